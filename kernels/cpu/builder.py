"""Loops, vectors and memory on top of llvmlite's builder of LLVM instructions."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32 = ir.FloatType()
POINTER = ir.PointerType()


class Index:
    """A 64-bit integer that is known only when the kernel runs. `//` and `%` take it to be at least zero."""

    def __init__(self, builder: "Builder", value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def _apply(self, instruction: Callable[..., ir.Value], other: "Index | int") -> "Index":
        return Index(self.builder, instruction(self.value, self.builder.index(other).value))

    def __add__(self, other: "Index | int") -> "Index":
        return self._apply(self.builder.add, other)

    def __sub__(self, other: "Index | int") -> "Index":
        return self._apply(self.builder.sub, other)

    def __mul__(self, other: "Index | int") -> "Index":
        return self._apply(self.builder.mul, other)

    def __floordiv__(self, other: "Index | int") -> "Index":
        return self._apply(self.builder.udiv, other)

    def __mod__(self, other: "Index | int") -> "Index":
        return self._apply(self.builder.urem, other)

    def __lt__(self, other: "Index | int") -> ir.Value:
        return self.builder.icmp_signed("<", self.value, self.builder.index(other).value)

    def at_most(self, other: "Index | int") -> "Index":
        return self._apply(functools.partial(self.builder.select, self < other), other)

    def count_of(self, size: "Index | int") -> "Index":
        """How many pieces of this size cover it."""
        return (self + size - 1) // size


class Builder(ir.IRBuilder):
    """Writes one function, which returns nothing. `arguments` holds its pointers, and an `Index` for each integer."""

    def __init__(self, module: ir.Module, name: str, parameters: Sequence[ir.Type]) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
        self._entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(self._entry).branch(body)
        super().__init__(body)
        self.arguments: list[Any] = [Index(self, each) if each.type == I64 else each for each in function.args]

    def index(self, value: Index | int) -> Index:
        return value if isinstance(value, Index) else Index(self, I64(value))

    def scratch(self, kind: ir.Type, count: int = 1) -> ir.Value:
        """Room on the stack, which every turn of a loop reuses."""
        with self.goto_block(self._entry):
            room = self.alloca(kind, I64(count))
        room.align, room.type = 64, POINTER
        return room

    def table(self, kind: ir.Type, numbers: Sequence[float]) -> ir.Value:
        table = ir.GlobalVariable(self.module, ir.ArrayType(kind, len(numbers)), self.module.get_unique_name("table"))
        table.initializer, table.global_constant, table.linkage = table.value_type(list(numbers)), True, "private"
        table.type = POINTER
        return table

    def address(self, base: ir.Value, kind: ir.Type, offset: Index | int) -> ir.Value:
        """Of the item of this type at this offset."""
        return self.gep(base, [self.index(offset).value], source_etype=kind)

    def read(self, base: ir.Value, kind: ir.Type, offset: Index | int = 0, lanes: int = 0) -> ir.Value:
        """One item, or a vector of `lanes` neighbours."""
        return self.load(self.address(base, kind, offset), align=1, typ=ir.VectorType(kind, lanes) if lanes else kind)

    def write(self, base: ir.Value, offset: Index | int, value: ir.Value) -> None:
        """`offset` counts items of the value's type, or of its lanes' type."""
        self.store(value, self.address(base, getattr(value.type, "element", value.type), offset), align=1)

    def prefetch(self, address: ir.Value) -> None:
        """A hint to the cache, which may name any address."""
        signature = ir.FunctionType(ir.VoidType(), [POINTER, I32, I32, I32])
        for_reading, keep_close, data = I32(0), I32(3), I32(1)
        self.call(
            self.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature), [address, for_reading, keep_close, data]
        )

    def intrinsic(self, name: str, *operands: ir.Value, result: ir.Type | None = None) -> ir.Value:
        """Call an LLVM intrinsic that is overloaded on the vector type of its first operand."""
        kind = operands[0].type
        signature = ir.FunctionType(result or kind, [each.type for each in operands])
        name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        return self.call(self.module.declare_intrinsic(name, fnty=signature), operands)

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.shuffle_vector(first, second, vector_constant(I32, tuple(lanes)))

    def broadcast(self, scalar: ir.Value, lanes: int) -> ir.Value:
        one = self.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
        return self.shuffle(one, one, [0] * lanes)

    @contextmanager
    def loop(self, start: Index | int, stop: Index | int, step: int = 1) -> Iterator[Index]:
        before, (test, body, after) = self.block, (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        counter = Index(self, self.phi(I64))
        counter.value.add_incoming(self.index(start).value, before)
        self.cbranch(counter < stop, body, after)
        self.position_at_end(body)
        yield counter
        counter.value.add_incoming((counter + step).value, self.block)
        self.branch(test)
        self.position_at_end(after)

    def fold(self, combine: Callable[..., ir.Value], start: ir.Value, count: int, term: Callable[..., Any]) -> ir.Value:
        """Combine `start` with term(0), term(1) and so on, in that order."""
        if count <= 2:
            return functools.reduce(combine, (term(self.index(n)) for n in range(count)), start)
        total = self.scratch(start.type)
        self.store(start, total)
        with self.loop(0, count) as n:
            self.store(combine(self.load(total, typ=start.type), term(n)), total)
        return self.load(total, typ=start.type)


# llvmlite makes an object of every lane, which without this cache would be most of the time that tracing takes.
@functools.cache
def vector_constant(kind: ir.Type, numbers: tuple[int, ...]) -> ir.Constant:
    return ir.VectorType(kind, len(numbers))(list(numbers))


def splat(kind: ir.Type, number: float, lanes: int) -> ir.Constant:
    """The same number in every lane."""
    return _splat(kind, number, math.copysign(1, number), lanes)


@functools.cache
def _splat(kind: ir.Type, number: float, sign: float, lanes: int) -> ir.Constant:
    """`sign` keeps 0.0 and -0.0 apart in the cache."""
    return ir.VectorType(kind, lanes)(kind(float(number) if kind == F32 else number))
