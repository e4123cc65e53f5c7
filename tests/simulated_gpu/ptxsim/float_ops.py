"""Floating-point arithmetic, comparisons and conversions, on single values and on pairs."""

from collections.abc import Callable

import numpy as np

from tests.simulated_gpu.ptxsim.floats import F32, FORMATS, ROUNDERS, Array, join, split, sticky_sum
from tests.simulated_gpu.ptxsim.integer_ops import COMPARISONS
from tests.simulated_gpu.ptxsim.opcodes import Handler, dtype_of, elementwise, opcode
from tests.simulated_gpu.ptxsim.parser import Instruction, Register, as_tuple
from tests.simulated_gpu.ptxsim.threads import Threads

_TYPE = r"(f32|f16|bf16)(x2)?"
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "add": sticky_sum,
    "sub": lambda a, b: sticky_sum(a, -b),
    "mul": np.multiply,  # exact in FP64
    "fma": lambda a, b, c: sticky_sum(a * b, c),
}


def _on_words(function: Callable[..., Array], sources: int, kind: str, paired: str | None) -> Handler:
    bits = FORMATS[kind].bits

    def on_halves(*words: Array) -> Array:
        return join([function(*halves) for halves in zip(*[split(word, bits) for word in words], strict=True)])

    def undefined_halves(*shadows: Array) -> Array:
        return join([-(half != 0).astype(half.dtype) for half in split(np.bitwise_or.reduce(shadows), bits)])

    if paired:
        return elementwise(on_halves, [f"b{2 * bits}"] * sources, sources, undefined_halves)
    return elementwise(function, [f"b{bits}"] * sources)


def _on_values(
    function: Callable[..., Array], sources: int, kind: str, paired: str | None, ftz: str | None, mode: str = "rn"
) -> Handler:
    format = FORMATS[kind]

    def compute(*words: Array) -> Array:
        if ftz:
            exact = function(*[format.flush(format.decode(word)) for word in words])
            return format.encode(format.flush(format.round(exact, mode)))
        return format.encode(function(*map(format.decode, words)), mode)

    return _on_words(compute, sources, kind, paired)


def _contracting(name: str, unfused: Handler) -> Handler:
    """ptxas may fuse an FP32 `mul` into an `add` or `sub` if neither names a rounding mode."""

    def run(threads: Threads, instruction: Instruction) -> None:
        if not threads.launch.leeway.contract or threads.active is not None:
            return unfused(threads, instruction)
        destination, *sources = instruction.operands
        a, b = (F32.decode(threads.read(source, 32)) for source in sources)
        known = [threads.factors.get(each.name) if isinstance(each, Register) else None for each in sources]
        if name != "mul" and known[0] is not None:
            a = np.multiply(*known[0])
        elif name != "mul" and known[1] is not None:
            b = np.multiply(*known[1])
        threads.write(destination, F32.encode(_ARITHMETIC[name](a, b)), threads.undefined(*sources))
        if name == "mul" and isinstance(destination, Register):
            threads.factors[destination.name] = (a, b)
        return None

    return run


@opcode(rf"(add|sub|mul|fma)(?:\.(rn|rz))?(\.ftz)?\.{_TYPE}")
def _arithmetic(name: str, mode: str | None, ftz: str | None, kind: str, paired: str | None) -> Handler:
    handler = _on_values(_ARITHMETIC[name], 3 if name == "fma" else 2, kind, paired, ftz, mode or "rn")
    return _contracting(name, handler) if kind == "f32" and not (mode or ftz or paired) else handler


@opcode(r"(div|rcp|sqrt)\.rn(\.ftz)?\.f32")
def _correctly_rounded(name: str, ftz: str | None) -> Handler:
    function = {"div": np.divide, "rcp": np.reciprocal, "sqrt": np.sqrt}[name]
    return _on_values(function, function.nin, "f32", None, ftz)


@opcode(r"(rcp\.approx|ex2\.approx|div\.full)(\.ftz)?\.f32")
def _approximate(name: str, ftz: str | None) -> Handler:
    function = {"rcp.approx": np.reciprocal, "ex2.approx": np.exp2, "div.full": np.divide}[name]

    def run(threads: Threads, instruction: Instruction) -> None:
        def estimate(*values: Array) -> Array:
            exact = function(*values)
            rounded = F32.round(exact)
            error = np.ldexp(float(threads.launch.leeway.approx_error), F32.exponent(exact) - F32.mantissa_bits)
            return np.where(rounded == exact, exact, rounded + error * np.sign(exact))

        _on_values(estimate, function.nin, "f32", None, ftz)(threads, instruction)

    return run


@opcode(rf"(min|max)(\.ftz)?(\.NaN)?(\.xorsign\.abs)?\.{_TYPE}")
def _extreme(
    name: str, ftz: str | None, nan: str | None, xorsign: str | None, kind: str, paired: str | None
) -> Handler:
    keeps_nan, drops_nan = (np.minimum, np.fmin) if name == "min" else (np.maximum, np.fmax)
    pick = keeps_nan if nan else drops_nan

    def extreme(a: Array, b: Array) -> Array:
        if xorsign:
            return np.copysign(pick(np.abs(a), np.abs(b)), 0.5 - (np.signbit(a) ^ np.signbit(b)))
        return np.where(a == b, np.where(np.signbit(a) == (name == "min"), a, b), pick(a, b))  # -0 is below +0

    of_two = _on_values(extreme, 2, kind, paired, ftz)
    of_three = _on_values(lambda a, b, c: extreme(extreme(a, b), c), 3, kind, paired, ftz)  # since Blackwell
    return lambda threads, instruction: (of_three if len(instruction.operands) == 4 else of_two)(threads, instruction)


@opcode(rf"(abs|neg)\.{_TYPE}")
def _sign(name: str, kind: str, paired: str | None) -> Handler:
    sign = FORMATS[kind].sign_bit
    return _on_words((lambda a: a & (sign - 1)) if name == "abs" else (lambda a: a ^ sign), 1, kind, paired)


@opcode(r"copysign\.f32")
def _copy_sign() -> Handler:
    return elementwise(lambda sign, size: (sign & F32.sign_bit) | (size & (F32.sign_bit - 1)), ["b32"] * 2)


@opcode(rf"setp\.(?:(eq|ne|lt|le|gt|ge)(u)?|(num|nan))\.{_TYPE}")
def _compare(name: str | None, or_unordered: str | None, test: str | None, kind: str, paired: str | None) -> Handler:
    def compare(*words: Array) -> Array:
        a, b = map(FORMATS[kind].decode, words)
        unordered = np.isnan(a) | np.isnan(b)
        if name is None:
            return unordered if test == "nan" else ~unordered
        return np.where(unordered, bool(or_unordered), COMPARISONS[name](a, b))

    def compare_halves(threads: Threads, instruction: Instruction) -> None:
        destinations, a, b = instruction.operands
        left, right = (split(threads.read(each, 32), 16) for each in (a, b))
        shadows = split(threads.shadow(a, 32) | threads.shadow(b, 32), 16)
        for destination, *halves, shadow in zip(as_tuple(destinations), left, right, shadows, strict=True):
            threads.write(destination, compare(*halves), shadow != 0)

    return compare_halves if paired else _on_words(compare, 2, kind, None)


@opcode(r"cvt(?:\.(rn|rz|rm|rp|rna))?(\.satfinite)?\.(f32|tf32|f16|bf16|e4m3)(x2)?\.(f32|f16|bf16|e4m3)(x2)?")
def _convert(
    mode: str | None, saturate: str | None, target: str, to_pair: str | None, source: str, from_pair: str | None
) -> Handler:
    old, new = FORMATS[source], FORMATS[target]

    def convert(word: Array) -> Array:
        return new.encode(old.decode(word), mode or "rn", bool(saturate))

    def undefined_halves(high: Array, low: Array) -> Array:
        return join([-(shadow != 0).astype(new.word) for shadow in (low, high)])

    if from_pair:
        return elementwise(lambda pair: join(list(map(convert, split(pair, old.bits)))), [f"b{2 * old.bits}"])
    if to_pair:
        return elementwise(
            lambda high, low: join([convert(low), convert(high)]), [f"b{old.bits}"] * 2, 2, undefined_halves
        )
    return elementwise(convert, [f"b{old.bits}"])


@opcode(r"cvt\.(rn|rz|rm|rp)\.(f32|f16|bf16)\.([su](?:8|16|32))")
def _from_integer(mode: str, target: str, source: str) -> Handler:
    return elementwise(lambda a: FORMATS[target].encode(a.astype(np.float64), mode), [source])


@opcode(r"cvt\.(rn|rz|rm|rp)i(\.ftz)?\.f32\.f32")
def _round_to_whole(mode: str, ftz: str | None) -> Handler:
    return _on_values(ROUNDERS[mode], 1, "f32", None, ftz)


@opcode(r"cvt\.(rn|rz|rm|rp)i\.([su](?:8|16|32))\.f32")
def _to_integer(mode: str, target: str) -> Handler:
    limits = np.iinfo(dtype_of(target))

    def convert(word: Array) -> Array:
        return np.nan_to_num(ROUNDERS[mode](F32.decode(word))).clip(limits.min, limits.max).astype(limits.dtype)

    return elementwise(convert, ["b32"])
