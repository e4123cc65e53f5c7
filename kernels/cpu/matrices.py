"""Reading and writing a matrix in memory, as FP32 vectors, in squares of 16 × 16 values."""

from dataclasses import dataclass, replace

import torch
from llvmlite import ir

from ifformats.kernels.cpu.builder import F32, I16, I32, Builder, Index, splat

SIDE = 16
_STORED_AS = {torch.float32: F32, torch.bfloat16: I16, torch.float16: ir.HalfType()}


def _transpose(b: Builder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Swap the two off-diagonal quarters of the square, then those of each quarter, and so on."""
    vectors = list(vectors)
    for half in (8, 4, 2, 1):
        for line in (line for line in range(SIDE) if not line & half):
            pair = vectors[line], vectors[line + half]
            vectors[line] = b.shuffle(*pair, [SIDE + n - half if n & half else n for n in range(SIDE)])
            vectors[line + half] = b.shuffle(*pair, [SIDE + n if n & half else n + half for n in range(SIDE)])
    return vectors


def _widen(b: Builder, vector: ir.Value, dtype: torch.dtype) -> ir.Value:
    floats = ir.VectorType(F32, SIDE)
    if dtype == torch.bfloat16:
        return b.bitcast(b.shl(b.zext(vector, ir.VectorType(I32, SIDE)), splat(I32, 16, SIDE)), floats)
    return b.fpext(vector, floats)


def _narrow(b: Builder, vector: ir.Value, dtype: torch.dtype) -> ir.Value:
    stored = ir.VectorType(_STORED_AS[dtype], SIDE)
    if dtype != torch.bfloat16:
        return b.fptrunc(vector, stored)
    # By integer arithmetic, because x86's own instruction flushes subnormals to zero.
    bits, sixteen = b.bitcast(vector, ir.VectorType(I32, SIDE)), splat(I32, 16, SIDE)
    is_odd = b.and_(b.lshr(bits, sixteen), splat(I32, 1, SIDE))
    rounded = b.lshr(b.add(b.add(bits, splat(I32, 0x7FFF, SIDE)), is_odd), sixteen)
    return b.trunc(b.select(b.fcmp_ordered("ord", vector, vector), rounded, splat(I32, 0x7FC0, SIDE)), stored)


@dataclass(frozen=True)
class Matrix:
    """A matrix whose lines in memory are its rows, or with `column_major` its columns.

    A square that hangs over the edge, or whose values are not neighbours, is copied through the stack value by value.
    """

    builder: Builder
    pointer: ir.Value
    dtype: torch.dtype
    rows: Index
    columns: Index
    column_major: bool
    line_stride: Index
    value_stride: Index
    lookahead: Index  # how many values past those in use to fetch into the cache

    def dense_like(self, pointer: ir.Value, rows: Index, columns: Index, column_major: bool) -> "Matrix":
        """A matrix of the same dtype with no gaps."""
        strides = rows if column_major else columns, self.builder.index(1)
        return Matrix(self.builder, pointer, self.dtype, rows, columns, column_major, *strides, self.lookahead)

    def transposed(self) -> "Matrix":
        return replace(self, rows=self.columns, columns=self.rows, column_major=not self.column_major)

    def load(self, row: Index, column: Index) -> list[ir.Value]:
        """The square with this corner, as a vector for each column. Values past the edge are zero."""
        b, kind, square = self.builder, _STORED_AS[self.dtype], _Square(self, row, column)
        with b.if_then(square.is_staged, likely=False):
            b.write(square.stage, 0, ir.VectorType(kind, SIDE * SIDE)(None))
            square.copy(to_stage=True)
        lines = [_widen(b, b.read(square.line(n), kind, 0, SIDE), self.dtype) for n in range(SIDE)]
        return lines if self.column_major else _transpose(b, lines)

    def store(self, row: Index, column: Index, columns: list[ir.Value]) -> None:
        b, square = self.builder, _Square(self, row, column)
        for n, line in enumerate(columns if self.column_major else _transpose(b, columns)):
            b.write(square.line(n), 0, _narrow(b, line, self.dtype))
        with b.if_then(square.is_staged, likely=False):
            square.copy(to_stage=False)


class _Square:
    """Where the 16 lines of a square are: in the matrix itself, or on the stage."""

    def __init__(self, matrix: Matrix, row: Index, column: Index) -> None:
        b, self._matrix, self._kind = matrix.builder, matrix, _STORED_AS[matrix.dtype]
        line, place = (column, row) if matrix.column_major else (row, column)
        lines, length = (matrix.columns, matrix.rows) if matrix.column_major else (matrix.rows, matrix.columns)
        self._lines, self._length = (lines - line).at_most(SIDE), (length - place).at_most(SIDE)
        self._corner = b.address(matrix.pointer, self._kind, line * matrix.line_stride + place * matrix.value_stride)
        scattered = b.icmp_signed("!=", matrix.value_stride.value, b.index(1).value)
        self.is_staged = b.or_(scattered, self._lines.at_most(self._length) < SIDE)
        self.stage = b.scratch(self._kind, SIDE * SIDE)
        self.start = b.select(self.is_staged, self.stage, self._corner)
        self.stride = Index(b, b.select(self.is_staged, b.index(SIDE).value, matrix.line_stride.value))

    def line(self, number: int) -> ir.Value:
        b = self._matrix.builder
        address = b.address(self.start, self._kind, self.stride * number)
        b.prefetch(b.address(address, self._kind, self._matrix.lookahead))
        return address

    def copy(self, to_stage: bool) -> None:
        matrix, b = self._matrix, self._matrix.builder
        with b.loop(0, self._lines) as line, b.loop(0, self._length) as place:
            in_matrix = self._corner, line * matrix.line_stride + place * matrix.value_stride
            on_stage = self.stage, line * SIDE + place
            (source, offset), target = (in_matrix, on_stage) if to_stage else (on_stage, in_matrix)
            b.write(*target, b.read(source, self._kind, offset))
