"""The Hadamard matrices that both quantizers multiply by."""

import functools

import torch

# Bit i is the fixed sign of place i in a rotation block. Any random pattern serves; this one is from pi's fraction.
_FIXED_SIGNS = 0x243F6A8885A308D313198A2E03707344


@functools.cache
def block_matrix(size: int, fixed_signs: bool) -> torch.Tensor:
    """diag(signs) @ H, over the largest power of two not above sqrt(size). `Spec.rotation_norm` makes it orthogonal."""
    entries = [
        [(-1.0) ** ((row & column).bit_count() + (fixed_signs and _FIXED_SIGNS >> row & 1)) for column in range(size)]
        for row in range(size)
    ]
    return torch.tensor(entries, dtype=torch.float32, device="cpu") / 2 ** ((size.bit_length() - 1) // 2)


@functools.cache
def tensor_core_matrix(
    size: int, fixed_signs: bool, tile: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A block-diagonal rotation (the identity for size 0), its columns shuffled to give each thread whole groups.

    A tensor core deals each 8 columns of a product out to 4 threads, in pairs. With this order a thread's pairs are
    neighbours once `rotation.rotate` renames them, so a group's peak and error need no traffic between threads.
    """
    matrix = (
        torch.block_diag(*[block_matrix(size, fixed_signs)] * (tile // size)) if size else torch.eye(tile, device="cpu")
    )
    return matrix.view(tile, 4, tile // 8, 2).transpose(1, 2).reshape(tile, tile).to(device, dtype)
