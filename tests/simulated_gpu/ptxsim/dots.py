"""How a tensor core rounds. The ISA leaves that open, so this follows published measurements of A100 and H100."""

import numpy as np

from tests.simulated_gpu.ptxsim.floats import F32, Array, FloatFormat

_NO_EXPONENT = -400


def _exponent(x: Array, format: FloatFormat) -> Array:
    return np.where(x == 0, _NO_EXPONENT, format.exponent(x)).astype(np.int16)


def truncating_dot(a: Array, b: Array, c: Array, format: FloatFormat, arch: int) -> Array:
    """One instruction's a @ b.T + c, for [batch, rows, depth] operands.

    A run of exact products and the accumulator are aligned to the largest exponent, cut off, added, and cut off again.
    """
    runs, kept_bits = (1, 25) if arch >= 90 else (2, 24)
    a, b = (np.ascontiguousarray(np.moveaxis(each, 2, 0)) for each in (a, b))
    for left, right in zip(np.split(a[:, :, :, None], runs), np.split(b[:, :, None, :], runs), strict=True):
        largest = np.maximum((_exponent(left, format) + _exponent(right, format)).max(0), _exponent(c, F32))
        scale = np.ldexp(1.0, kept_bits - largest)
        total = (np.trunc(left * right * scale).sum(0) + np.trunc(c * scale)) / scale
        c = np.where(np.abs(total) >= 2.0**128, total * np.inf, F32.round(total, "rz")) + 0.0
    return c
