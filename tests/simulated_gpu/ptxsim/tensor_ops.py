"""Tensor cores: Ampere's `mma.sync` and Hopper's `wgmma`. Matrices are FP64 [warps, rows, depth]."""

import numpy as np

from tests.simulated_gpu.ptxsim.dots import truncating_dot
from tests.simulated_gpu.ptxsim.errors import Fault, Unsupported
from tests.simulated_gpu.ptxsim.floats import F32, FORMATS, TF32, Array, FloatFormat
from tests.simulated_gpu.ptxsim.opcodes import Handler, opcode
from tests.simulated_gpu.ptxsim.parser import Instruction, Operand, as_tuple
from tests.simulated_gpu.ptxsim.threads import Threads

_SWIZZLE_BYTES = np.array([16, 128, 64, 32])  # for each mode of a descriptor; 16 is none


def _decode(words: Array, format: FloatFormat) -> Array:
    return format.decode(words & 0xFFFFE000 if format is TF32 else words)


def _fragments(threads: Threads, operand: Operand, format: FloatFormat) -> Array:
    """[warps, registers, 8 rows, the row's elements]: each register is a slab of 8 rows, and 4 lanes share a row."""
    words = np.stack([threads.read(register, 32).reshape(-1, 32) for register in as_tuple(operand)], 1)
    threads.require_defined("a tensor core's operand", *as_tuple(operand))
    return _decode(words.view(format.word), format).reshape(*words.shape[:2], 8, -1)


def _sixteen_rows(slabs: Array) -> Array:
    """Slabs alternate between the upper and lower 8 rows, and then move right."""
    return slabs.reshape(len(slabs), -1, 16, slabs.shape[3]).swapaxes(1, 2).reshape(len(slabs), 16, -1)


def _read_accumulator(threads: Threads, operand: Operand) -> Array:
    slabs = _fragments(threads, operand, F32)
    pairs = slabs.reshape(len(slabs), -1, 2, 8, 4).transpose(0, 1, 3, 4, 2)
    return _sixteen_rows(pairs.reshape(len(slabs), -1, 8, 8))


def _write_accumulator(threads: Threads, operand: Operand, matrix: Array) -> None:
    words = F32.encode(matrix).reshape(len(matrix), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    for register, word in zip(as_tuple(operand), words.reshape(-1, threads.count), strict=True):
        threads.write(register, word)


def _multiply(threads: Threads, a: Array, b: Array, c: Array, format: FloatFormat) -> Array:
    if threads.active is not None:
        raise Unsupported("a tensor core instruction in only some threads")
    if threads.launch.leeway.truncating_dots:
        return truncating_dot(a, b, c, format, threads.launch.arch)
    return np.einsum("wmk,wnk->wmn", a, b) + c


@opcode(r"mma\.sync\.aligned\.m16n8k(?:8|16)\.row\.col\.f32\.(f16|bf16|tf32)\.\1\.f32")
def _warp_multiply(kind: str) -> Handler:
    format = FORMATS[kind]

    def run(threads: Threads, instruction: Instruction) -> None:
        d, a, b, c = instruction.operands
        left = _sixteen_rows(_fragments(threads, a, format))
        right = _fragments(threads, b, format).swapaxes(1, 2).reshape(len(left), 8, -1)
        _write_accumulator(threads, d, _multiply(threads, left, right, _read_accumulator(threads, c), format))

    return run


def _described(threads: Threads, operand: Operand, rows: Array, transposed: Operand, format: FloatFormat) -> Array:
    """Rows [groups, rows] of the shared-memory matrix that each warp group's descriptor gives, 32 bytes deep."""
    descriptors = threads.read(operand, 64).reshape(-1, 128)
    threads.require_defined("a descriptor", operand)
    if (descriptors != descriptors[:, :1]).any():
        raise Fault("the threads of a warp group disagree on a descriptor")
    descriptor = descriptors[:, :1, None]
    if (descriptor >> 49 & 7).any():
        raise Unsupported("a descriptor with a base offset")
    start, leading, stride = ((descriptor >> shift & 0x3FFF).astype(np.int64) * 16 for shift in (0, 16, 32))
    width, size = _SWIZZLE_BYTES[descriptor >> 62], format.bits // 8
    row, depth = rows[:, None], np.arange(32 // size)
    if transposed:
        along, down = np.where(width == 16, stride, leading), np.where(width == 16, leading, stride)
        offset = row * size % width + row * size // width * along + depth % 8 * width + depth // 8 * down
    else:
        offset = row % 8 * width + row // 8 * stride + depth * size % width + depth * size // width * leading
    address = start + offset
    address ^= (address >> 3) & (width - 16)

    program = threads.program[::128].repeat(address[0].size)
    whole_group = np.full(address.size, 127)  # a reader that is no single warp, so that any unsynchronised write races
    data, shadow = threads.shared.load(address.ravel(), size, program, whole_group)
    if shadow.any():
        raise Fault("a tensor core reads uninitialised shared memory")
    return _decode(data.view(format.word), format).reshape(address.shape)


@opcode(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(?:8|16)\.f32\.(f16|bf16|tf32)\.\2")
def _group_multiply(columns: str, kind: str) -> Handler:
    format = FORMATS[kind]

    def run(threads: Threads, instruction: Instruction) -> None:
        d, a, b, accumulates, a_sign, b_sign, *transposes = instruction.operands
        a_transposed, b_transposed = [0, 0, *transposes][-2:]
        if isinstance(a, tuple):
            left = _sixteen_rows(_fragments(threads, a, format))
        else:
            left = _described(threads, a, np.arange(64), a_transposed, format).reshape(threads.count // 32, 16, -1)
        right = _described(threads, b, np.arange(int(columns)), b_transposed, format).repeat(4, 0)
        keeps = threads.read(accumulates, 1)
        if (a_sign, b_sign) != (1, 1) or keeps.any() != keeps.all():
            raise Unsupported("a negated operand, or accumulating in only some threads")
        c = _read_accumulator(threads, d) if keeps.all() else np.zeros((len(left), 16, int(columns)))
        _write_accumulator(threads, d, _multiply(threads, left, right, c, format))

    return run


@opcode(r"wgmma\.(?:fence|commit_group|wait_group)\.sync\.aligned")
def _already_complete() -> Handler:
    return lambda threads, instruction: None
