"""The random Hadamard transform of a tile's rows, on tensor cores."""

import triton
import triton.language as tl

from ifformats.kernels.gpu.intrinsics import INTERPRETED, dot, widen
from ifformats.kernels.gpu.noise import keyed_hash


@triton.jit
def rotate(tile: tl.tensor, matrix_ptr: tl.tensor, key_ptr: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The tile in FP32, rotated if SPEC asks for it. The matrix is `hadamard.tensor_core_matrix`."""
    if matrix_ptr is not None:
        side: tl.constexpr = SPEC.rotation_tile
        count: tl.constexpr = tile.numel // side
        place = tl.arange(0, side)
        matrix = tl.load(matrix_ptr + place[:, None] * side + place[None, :])
        if SPEC.fresh_signs:
            word = keyed_hash(place % SPEC.rotation, key_ptr, SPEC.sign_stream)
            sign = tl.where(word.to(tl.int32, bitcast=True) < 0, -1.0, 1.0)[:, None]
            matrix = widen(matrix) * sign if INTERPRETED else matrix * sign.to(matrix.dtype)
        shuffled = dot(tile.reshape(count, side), matrix)
        result = shuffled.reshape(count, side // 8, 4, 2).permute(0, 2, 1, 3).reshape(tile.shape)
    else:
        result = widen(tile)
    return result
