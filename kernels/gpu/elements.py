"""Rounding to a grid, and a grid's codes. Values arrive scaled and clamped to the grid's range."""

import triton
import triton.language as tl

from ifformats.kernels import spec
from ifformats.kernels.gpu.intrinsics import MAGIC, as_float, as_int, rint

NOISE_UNIT = tl.constexpr(spec.NOISE_UNIT)


@triton.jit
def binade(x: tl.tensor, SMALLEST_NORMAL: tl.constexpr) -> tl.tensor:
    """The power of two that sets a float grid's spacing at x."""
    return tl.maximum(as_float(as_int(x) & 0x7F800000), SMALLEST_NORMAL)


@triton.jit
def round_mantissa(x: tl.tensor, power: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Round to a multiple of power / 2**BITS, ties to even."""
    return tl.fma(power, -MAGIC / 2**BITS, tl.fma(power, MAGIC / 2**BITS, x))


@triton.jit
def _neighbours(magnitude: tl.tensor, GRID: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    low = tl.zeros_like(magnitude)
    high = low + GRID.values[1]
    for i in tl.static_range(1, tl.constexpr(GRID.size - 1)):
        low = tl.where(magnitude >= GRID.values[i], GRID.values[i], low)
        high = tl.where(magnitude >= GRID.values[i], GRID.values[i + 1], high)
    return low, high


@triton.jit
def _with_sign(magnitude: tl.tensor, x: tl.tensor) -> tl.tensor:
    return as_float(as_int(magnitude) | (as_int(x) & -0x80000000))


@triton.jit
def nearest(x: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    if GRID.is_integer:
        result = rint(x)
    elif GRID.mantissa_bits > 0:  # with no mantissa, an even mantissa is not an even code
        result = round_mantissa(x, binade(x, GRID.smallest_normal), GRID.mantissa_bits)
    else:
        result = tl.zeros_like(x)
        for i in tl.static_range(1, tl.constexpr(GRID.size)):
            middle = tl.full((), (GRID.values[i - 1] + GRID.values[i]) / 2, tl.float32)
            result = tl.where(tl.abs(x) > middle if i % 2 else tl.abs(x) >= middle, GRID.values[i], result)
        result = _with_sign(result, x)
    return result


@triton.jit
def stochastic(x: tl.tensor, noise: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    if GRID.is_integer:
        result = rint(x + noise * NOISE_UNIT)
    elif GRID.mantissa_bits >= 0:
        power = binade(x, GRID.smallest_normal)
        shaken = tl.fma(noise * (NOISE_UNIT / 2**GRID.mantissa_bits), power, x)
        result = round_mantissa(shaken, power, GRID.mantissa_bits)
    else:
        low, high = _neighbours(tl.abs(x), GRID)
        result = _with_sign(tl.where(tl.abs(x) - low > (noise * NOISE_UNIT + 0.5) * (high - low), high, low), x)
    return result


@triton.jit
def variance(x: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    """(x - low)(high - x): the squared error that stochastic rounding is expected to make."""
    if GRID.is_integer:
        near = tl.abs(x - rint(x))
        far = 1.0 - near
    elif GRID.mantissa_bits >= 0:
        power = binade(x, GRID.smallest_normal)
        near = tl.abs(x - round_mantissa(x, power, GRID.mantissa_bits))
        far = tl.fma(power, 0.5**GRID.mantissa_bits, -near)
    else:
        low, high = _neighbours(tl.abs(x), GRID)
        near = tl.abs(x) - low
        far = high - tl.abs(x)
    return near * far


@triton.jit
def float_code(magnitude: tl.tensor, SMALLEST_NORMAL: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    # Scaled so that its subnormals are FP32's subnormals, a small float's code is the top of FP32's bits.
    return as_int(magnitude * (1.0 / SMALLEST_NORMAL) * 2.0**-126) >> (23 - BITS)


@triton.jit
def float_value(code: tl.tensor, SMALLEST_NORMAL: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    return as_float(code << (23 - BITS)) * 2.0**126 * SMALLEST_NORMAL


@triton.jit
def encode(value: tl.tensor, original: tl.tensor, INDEX: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Two's complement for integers; otherwise sign and magnitude, where a zero keeps the original's sign."""
    grid: tl.constexpr = SPEC.grids[INDEX]
    if grid.is_integer:
        code = as_int(value + MAGIC) & (2**SPEC.bits - 1)
    else:
        if grid.mantissa_bits >= 0:
            code = float_code(tl.abs(value), grid.smallest_normal, grid.mantissa_bits)
        else:
            code = tl.zeros(value.shape, tl.int32)
            for i in tl.static_range(1, tl.constexpr(grid.size)):
                code = tl.where(tl.abs(value) >= grid.values[i], i, code)
        code = tl.where(original < 0, code | 2 ** (SPEC.bits - 1), code)
    return code


@triton.jit
def decode(code: tl.tensor, INDEX: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    grid: tl.constexpr = SPEC.grids[INDEX]
    signed = code << (32 - SPEC.bits)
    if grid.is_integer:
        value = (signed >> (32 - SPEC.bits)).to(tl.float32)
    else:
        index = code & (2 ** (SPEC.bits - 1) - 1)
        if grid.mantissa_bits >= 0:
            value = float_value(index, grid.smallest_normal, grid.mantissa_bits)
        else:
            value = tl.zeros(code.shape, tl.float32)
            for i in tl.static_range(1, tl.constexpr(grid.size)):
                value = tl.where(index == i, grid.values[i], value)
        value = _with_sign(value, as_float(signed))
    return value
