"""Counter-based noise: a function of a 64-bit key, a stream number and the element's place, and of nothing else.

Words are int32, whose arithmetic wraps around. The Triton kernels give the same bits.
"""

from typing import Any

import torch

from ifformats.kernels.spec import HASH_MULTIPLIERS, NOISE_RUN, STREAM_STRIDES, STREAMS_PER_DRAW, Spec


def _fold(word: torch.Tensor, shift: int) -> torch.Tensor:
    return word ^ ((word >> shift) & (2 ** (32 - shift) - 1))


def _hash(counter: torch.Tensor, low: torch.Tensor | int, high: torch.Tensor | int) -> torch.Tensor:
    # The key's halves enter at different rounds, so that no stream is a shifted copy of another.
    word = counter.int() * HASH_MULTIPLIERS[0] + low
    word = _fold(word, 16) * HASH_MULTIPLIERS[1] + high
    return _fold(_fold(word, 15) * HASH_MULTIPLIERS[2], 16)


def _keyed_hash(counter: torch.Tensor, key: torch.Tensor, stream: int) -> torch.Tensor:
    return _hash(counter, (key + stream * STREAM_STRIDES[0]).int(), ((key >> 32) + stream * STREAM_STRIDES[1]).int())


def run_words(
    key: torch.Tensor, row: torch.Tensor, column: torch.Tensor, length: Any, run: int, draw: int, spec: Spec
) -> torch.Tensor:
    """A uniform word for the run of `run` values that holds this place, in a matrix whose rows have `length`."""
    shift = run.bit_length() - 1
    counter = row * ((length + (run - 1)) >> shift) + (column >> shift)
    return _keyed_hash(counter, key, spec.noise_stream + draw * STREAMS_PER_DRAW)


def place_multipliers(device: torch.device | str) -> torch.Tensor:
    """An element's noise is its run's word times the number for its place. They are odd, so it stays uniform."""
    return _hash(torch.arange(1, NOISE_RUN + 1, device=device), 0, 0) | 1


def flips_sign(key: torch.Tensor, place: torch.Tensor, spec: Spec) -> torch.Tensor:
    """Whether a rotation with fresh signs negates this place in its block."""
    return _keyed_hash(place, key, spec.sign_stream) < 0
