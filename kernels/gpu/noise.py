"""Counter-based noise: a function of a 64-bit key, a stream number and the element's place, and of nothing else."""

import triton
import triton.language as tl

from ifformats.kernels import spec

NOISE_RUN = tl.constexpr(spec.NOISE_RUN)
STREAMS_PER_DRAW = tl.constexpr(spec.STREAMS_PER_DRAW)
MULTIPLIER_0, MULTIPLIER_1, MULTIPLIER_2 = map(tl.constexpr, spec.HASH_MULTIPLIERS)
LOW_STRIDE, HIGH_STRIDE = map(tl.constexpr, spec.STREAM_STRIDES)


@triton.jit
def _hash(counter: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    # The key's halves enter at different rounds, so that no stream is a shifted copy of another.
    word = counter.to(tl.uint32) * MULTIPLIER_0 + low
    word = (word ^ (word >> 16)) * MULTIPLIER_1 + high
    word = (word ^ (word >> 15)) * MULTIPLIER_2
    return word ^ (word >> 16)


@triton.jit
def keyed_hash(counter: tl.tensor, key_ptr: tl.tensor, STREAM: tl.constexpr) -> tl.tensor:
    key = tl.load(key_ptr)
    low = key.to(tl.uint32) + (STREAM * LOW_STRIDE) % 2**32
    high = (key >> 32).to(tl.uint32) + (STREAM * HIGH_STRIDE) % 2**32
    return _hash(counter, low, high)


@triton.jit
def _run_words(
    x: tl.tensor, key_ptr: tl.tensor, place: tl.tensor, RUN: tl.constexpr, DRAW: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """A word for each run of RUN values in the grouped tile x, whose `place` is as in `rounding.round_groups`."""
    rows = place[0].to(tl.uint32) + tl.arange(0, x.shape[0])[:, None, None]
    runs = (place[1] // RUN).to(tl.uint32) + tl.arange(0, x.shape[1] * SPEC.group // RUN)[None, :, None]
    counter = rows * tl.cast(tl.cdiv(place[2], RUN), tl.uint32) + runs
    return keyed_hash(counter, key_ptr, SPEC.noise_stream + DRAW * STREAMS_PER_DRAW)


@triton.jit
def group_noise(x: tl.tensor, key_ptr: tl.tensor, place: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A uniform signed 32-bit word, as FP32, for each group."""
    return _run_words(x, key_ptr, place, SPEC.group, 0, SPEC).to(tl.int32, bitcast=True).to(tl.float32)


@triton.jit
def element_noise(
    x: tl.tensor, key_ptr: tl.tensor, place: tl.tensor, DRAW: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    # An odd multiplier permutes the words, so each element's noise is exactly uniform, for one instruction.
    multipliers = _hash(tl.arange(1, NOISE_RUN + 1), 0, 0)[None, None, :] | 1
    words = (_run_words(x, key_ptr, place, NOISE_RUN, DRAW, SPEC) * multipliers).reshape(x.shape)
    return words.to(tl.int32, bitcast=True).to(tl.float32)
