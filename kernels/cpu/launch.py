"""Running the CPU kernels on tensors."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from ifformats.kernels.cpu import compiler
from ifformats.kernels.cpu.programs import Arguments, dequantize_module, quantize_module
from ifformats.kernels.cpu.threads import run_together
from ifformats.kernels.cpu.tiles import tile_shape
from ifformats.kernels.outputs import Packed, ShareAmax, Values, allocate, tensors_of
from ifformats.kernels.spec import Spec, round_up

_LARGEST_TILE = 128
_TASK_ELEMENTS = 2**15  # few enough that the second operand finds them in the cache
_THREAD_ELEMENTS = 2**18  # with fewer, waking a thread takes longer than it saves


@functools.cache
def _quantize_functions(row: Spec | None, column: Spec | None, dtype: torch.dtype) -> dict[str, Any]:
    return compiler.load(quantize_module(row, column, dtype))


@functools.cache
def _dequantize_function(spec: Spec, dtype: torch.dtype) -> Any:
    return compiler.load(dequantize_module(spec, dtype))["dequantize"]


def _arguments(matrix: torch.Tensor, key: int, *operands: Values | None) -> Arguments:
    rows, columns = matrix.shape
    task_columns = min(round_up(columns, _LARGEST_TILE), _TASK_ELEMENTS // _LARGEST_TILE)
    task_rows = round_up(_TASK_ELEMENTS // min(columns, task_columns), _LARGEST_TILE)
    pointers = [tuple(map(torch.Tensor.data_ptr, tensors_of(operand))) for operand in operands]
    arguments = Arguments(matrix.data_ptr(), rows, columns, *matrix.stride(), task_rows, task_columns, key, *pointers)
    arguments.tensors = matrix, operands  # a helper thread may outlive a caller that is interrupted
    return arguments


def _run(function: Callable[[Any], None], arguments: Arguments) -> None:
    arguments.next_task = 0
    threads = min(torch.get_num_threads(), 1 + arguments.rows * arguments.columns // _THREAD_ELEMENTS)
    run_together(functools.partial(function, ctypes.byref(arguments)), threads)


def _in_short_rows(x: torch.Tensor, spec: Spec) -> torch.Tensor:
    """The same groups in rows of one tile, if that can be. A tile is then one run of memory, and no lane is idle."""
    width = tile_shape(spec)[1]
    fits = x.is_contiguous() and x.shape[1] % width == 0 and not (spec.square or spec.column_major)
    return x.view(-1, width) if fits else x


def quantize(
    x: torch.Tensor, row: Spec | None, column: Spec | None, key: torch.Tensor | None, share_amax: ShareAmax | None
) -> tuple[Values | None, Values | None]:
    rows, columns = x.shape
    outputs = row and allocate(x, rows, columns, row), column and allocate(x, columns, rows, column)
    if row is not None and column is None:
        x = _in_short_rows(x, row)
    order = slice(None)
    if x.stride(0) == 1 and x.stride(1) != 1:  # the kernel wants each row's values side by side
        x, order = x.T, slice(None, None, -1)
    functions = _quantize_functions(*(row, column)[order], x.dtype)
    arguments = _arguments(x, 0 if key is None else int(key), *outputs[order])
    if (row and row.needs_amax) or (column and column.needs_amax):
        _run(functions["amax"], arguments)
        if share_amax is not None:
            amax = torch.tensor(list(arguments.amax)[order], dtype=torch.int32)
            share_amax(amax)  # in the operands' order, since the ranks' strides need not agree
            arguments.amax[:] = amax.tolist()[order]
    _run(functions["quantize"], arguments)
    return outputs


def dequantize(packed: Packed, length: int, dtype: torch.dtype, spec: Spec) -> torch.Tensor:
    out = packed.codes.new_empty((len(packed.codes), length), dtype=dtype)
    _run(_dequantize_function(spec, dtype), _arguments(_in_short_rows(out, spec), 0, packed))
    return out
