"""The kernels, as LLVM modules. Threads all run the same function, and take parts of the matrix from one counter."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir

from ifformats.kernels.arithmetic.elements import as_int
from ifformats.kernels.arithmetic.groups import Groups, decode_groups, dequantize, encode_groups, saturate
from ifformats.kernels.arithmetic.noise import flips_sign
from ifformats.kernels.arithmetic.primitives import group_max
from ifformats.kernels.arithmetic.rounding import RULES
from ifformats.kernels.arithmetic.scales import tensor_scale_of
from ifformats.kernels.cpu.builder import F32, I32, I64, POINTER, Builder, Index, splat, vector_constant
from ifformats.kernels.cpu.lanes import Lanes, tile_shape
from ifformats.kernels.cpu.matrices import Matrix
from ifformats.kernels.cpu.tiles import Tile, TileNoise
from ifformats.kernels.hadamard import block_matrix
from ifformats.kernels.spec import Spec


class Arguments(ctypes.Structure):
    """What each function is given a pointer to. Every field is 64 bits wide."""

    _fields_ = (
        ("matrix", ctypes.c_void_p),  # the input of `amax` and `quantize`, and the output of `dequantize`
        *((name, ctypes.c_int64) for name in ("rows", "columns", "row_stride", "column_stride")),
        *((name, ctypes.c_int64) for name in ("task_rows", "task_columns", "lookahead", "key")),
        ("row_operand", ctypes.c_void_p * 3),  # its values, or the parts of a `Packed`
        ("column_operand", ctypes.c_void_p * 3),
        ("amax", ctypes.c_int32 * 2),  # of the two operands
        ("next_task", ctypes.c_int64),
    )


class _Function(Builder):
    """A function of `Arguments`."""

    def __init__(self, module: ir.Module, name: str, dtype: torch.dtype) -> None:
        super().__init__(module, name, [POINTER])
        sizes, strides = map(self.integer, ("rows", "columns")), map(self.integer, ("row_stride", "column_stride"))
        rows, columns = sizes
        self.matrix = Matrix(self, self.pointers("matrix")[0], dtype, rows, columns, False, *strides, self.integer("lookahead"))

    def field(self, name: str) -> ir.Value:
        return self.address(self.arguments[0], I64, getattr(Arguments, name).offset // 8)

    def integer(self, name: str) -> Index:
        return Index(self, self.read(self.field(name), I64))

    def pointers(self, name: str) -> list[ir.Value]:
        return [self.read(self.field(name), POINTER, n) for n in range(getattr(Arguments, name).size // 8)]

    @contextmanager
    def tasks(self) -> Iterator[list[tuple[Index, Index]]]:
        """Loop over the tasks that this thread gets, with each one's range of rows and of columns."""
        height, width = self.integer("task_rows"), self.integer("task_columns")
        across = self.matrix.columns.count_of(width)
        count = across * self.matrix.rows.count_of(height)
        claim, work, done = (self.append_basic_block() for _ in range(3))
        self.branch(claim)
        self.position_at_end(claim)
        task = Index(self, self.atomic_rmw("add", self.field("next_task"), I64(1), "monotonic"))
        self.cbranch(task < count, work, done)
        self.position_at_end(work)
        row, column = task // across * height, task % across * width
        yield [(row, (row + height).at_most(self.matrix.rows)), (column, (column + width).at_most(self.matrix.columns))]
        self.branch(claim)
        self.position_at_end(done)

    @contextmanager
    def tiles(self, spec: Spec, source: Matrix, task: Sequence[tuple[Index, Index]], by_rows: bool) -> Iterator[Tile]:
        """Loop over the tiles of one operand in a task: along its rows, or down its columns."""
        rows, columns = reversed(task) if source.column_major else task
        height, width = tile_shape(spec)
        length = source.columns.count_of(spec.rotation or 1) * (spec.rotation or 1)
        order = slice(None, None, 1 if by_rows else -1)
        outer, inner = (self.loop(*rows, height), self.loop(*columns, width))[order]
        with outer as first, inner as second:
            row, column = (first, second)[order]
            yield Tile(self, spec, row, column, length)

    def signs(self, spec: Spec) -> ir.Value | None:
        """Points to the first column of the rotation's matrix: its signs, over a power of two."""
        if not spec.rotation:
            return None
        factors = block_matrix(spec.rotation, not spec.fresh_signs)[:, 0].tolist()
        if not spec.fresh_signs:
            return self.table(F32, factors)
        key: Any = Lanes(self, spec.rotation, self.broadcast(self.integer("key").value, spec.rotation))
        place: Any = Lanes(self, spec.rotation, vector_constant(I32, tuple(range(spec.rotation))))
        flipped: Any = key.new_full((), -factors[0], torch.float32).where(flips_sign(key, place, spec), factors[0])
        self.write(signs := self.scratch(F32, spec.rotation), 0, flipped.value)
        return signs


def _operands(b: _Function, row: Spec | None, column: Spec | None) -> list[tuple[int, Spec, Matrix, ir.Value | None]]:
    sources = ((row, b.matrix), (column, b.matrix.transposed()))
    return [(side, spec, source, b.signs(spec)) for side, (spec, source) in enumerate(sources) if spec is not None]


def _write_amax(b: _Function, row: Spec | None, column: Spec | None) -> None:
    operands = []
    for side, spec, source, signs in _operands(b, row, column):
        if spec.needs_amax:
            # Groups do not matter here, and with no rotation neither does direction: columns need no shuffling.
            plain = Spec(rotation=spec.rotation, column_major=source.column_major or not spec.rotation)
            lanes = math.prod(tile_shape(plain)) // plain.group
            b.write(peaks := b.scratch(I32, lanes), 0, splat(I32, 0, lanes))
            operands.append((side, plain, source if spec.rotation else b.matrix.transposed(), signs, peaks))
    with b.tasks() as task:
        for _, spec, source, signs, peaks in operands:
            with b.tiles(spec, source, task, by_rows=not source.column_major) as tile:
                tile.load(source, signs)
                peak: Any = group_max(as_int(tile.per_element().abs()), spec)
                b.write(peaks, 0, b.intrinsic("smax", peak.value, b.read(peaks, I32, 0, tile.lanes)))
    for side, spec, _, _, peaks in operands:
        peak = b.intrinsic("vector.reduce.smax", b.read(peaks, I32, 0, math.prod(tile_shape(spec)) // spec.group), result=I32)
        b.atomic_rmw("max", b.address(b.field("amax"), I32, side), peak, "monotonic")
    b.ret_void()


def _write_quantize(b: _Function, row: Spec | None, column: Spec | None) -> None:
    operands, key, dtype = _operands(b, row, column), b.integer("key"), b.matrix.dtype
    outputs, amaxes = (
        map(b.pointers, ("row_operand", "column_operand")),
        [b.read(b.field("amax"), F32, n) for n in (0, 1)],
    )
    pointers = list(outputs)
    with b.tasks() as task:
        for side, spec, source, signs in operands:
            with b.tiles(spec, source, task, by_rows=not spec.column_major) as tile:
                tile.load(source, signs)
                x, amax = tile.per_element(), tile.per_group(amaxes[side])
                out = b.matrix.dense_like(pointers[side][0], source.rows, tile.length, spec.column_major)
                if not spec.candidates:
                    tile.store(out, x * spec.rotation_norm)
                    continue
                tensor_scale: Any = tensor_scale_of(amax, spec)
                rounded = RULES[spec.rounding](Groups(x, amax, tensor_scale), TileNoise(tile, key), spec)
                if not spec.packed:
                    tile.store(out, saturate(dequantize(rounded, tensor_scale, spec), dtype, spec))
                    continue
                tile.store_packed(pointers[side][0], pointers[side][1], source.rows, *encode_groups(rounded, x, spec))
                with b.if_then(tile.row + tile.column < 1, likely=False):
                    b.write(pointers[side][2], 0, b.extract_element(tensor_scale.value, I32(0)))
    b.ret_void()


def quantize_module(row: Spec | None, column: Spec | None, dtype: torch.dtype) -> ir.Module:
    """`amax` finds the operands' largest magnitudes. `quantize` then makes both operands from one read of a task."""
    module = ir.Module()
    _write_amax(_Function(module, "amax", dtype), row, column)
    _write_quantize(_Function(module, "quantize", dtype), row, column)
    return module


def dequantize_module(spec: Spec, dtype: torch.dtype) -> ir.Module:
    """`dequantize` unpacks the row operand into the matrix."""
    b = _Function(ir.Module(), "dequantize", dtype)
    codes, scales, tensor_scale = b.pointers("row_operand")
    tensor_scale = b.read(tensor_scale, F32)
    with b.tasks() as task, b.tiles(spec, b.matrix, task, by_rows=True) as tile:
        rounded = decode_groups(*tile.load_packed(codes, scales, b.matrix.rows), spec)
        tile.store(b.matrix, saturate(dequantize(rounded, tile.per_group(tensor_scale), spec), dtype, spec))
    b.ret_void()
    return b.module
