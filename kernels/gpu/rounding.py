"""The rounding rules, a function each. Each returns the elements' values on their grids, the scales and the grids."""

import triton
import triton.language as tl

from ifformats.kernels.gpu.groups import best_candidate, unit_of
from ifformats.kernels.gpu.intrinsics import reciprocal
from ifformats.kernels.gpu.noise import element_noise, group_noise
from ifformats.kernels.gpu.scales import covering_scale, nearest_scale, nonzero_scale, stochastic_scale
from ifformats.kernels.spec import Rounding

NEAREST, STOCHASTIC = tl.constexpr(Rounding.NEAREST.value), tl.constexpr(Rounding.STOCHASTIC.value)


@triton.jit
def _round_stochastically(
    x: tl.tensor, amax: tl.tensor, tensor_scale: tl.tensor, key_ptr: tl.tensor, place: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Unbiased, because no scale clips and the choice is made before the noise is seen."""
    draws = [element_noise(x, key_ptr, place, 0, SPEC)]
    if SPEC.choose_after:  # each candidate gets independent noise, as in the paper's code
        for i in tl.static_range(1, tl.constexpr(SPEC.candidate_count)):
            draws += [element_noise(x, key_ptr, place, i, SPEC)]
    return best_candidate(x, amax, tensor_scale, draws, covering_scale, not SPEC.choose_after, SPEC)


@triton.jit
def _block_sum(x: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    groups: tl.constexpr = SPEC.rotation // SPEC.group
    return tl.sum(tl.sum(x, 2).reshape(x.shape[0], x.shape[1] // groups, groups), 2, keep_dims=True)


@triton.jit
def _round_with_eden(
    x: tl.tensor, amax: tl.tensor, tensor_scale: tl.tensor, key_ptr: tl.tensor, place: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """MS-EDEN: multiply each scale by <x, x> / <x, rounded> over its rotation block, and round it stochastically."""
    noise = group_noise(x, key_ptr, place, SPEC)
    value, scale, choice = best_candidate(x, amax, tensor_scale, None, nonzero_scale, False, SPEC)
    exact = x * reciprocal(tensor_scale)
    energy = _block_sum(exact * exact, SPEC)
    overlap = _block_sum(exact * (value * (scale * unit_of(choice, 1.0, SPEC))), SPEC)
    correction = tl.where(overlap > 0, energy / overlap, 1.0)
    corrected = scale.reshape(x.shape[0], energy.shape[1], SPEC.rotation // SPEC.group) * correction
    return value, stochastic_scale(corrected.reshape(scale.shape), noise, SPEC), choice


@triton.jit
def round_groups(
    x: tl.tensor, amax: tl.tensor, tensor_scale: tl.tensor, key_ptr: tl.tensor, place: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`place` holds the row and column of the tile's corner, and the length of the operand's rows."""
    if SPEC.rounding == NEAREST:
        rounded = best_candidate(x, amax, tensor_scale, None, nearest_scale, False, SPEC)
    elif SPEC.rounding == STOCHASTIC:
        rounded = _round_stochastically(x, amax, tensor_scale, key_ptr, place, SPEC)
    else:
        rounded = _round_with_eden(x, amax, tensor_scale, key_ptr, place, SPEC)
    return rounded
