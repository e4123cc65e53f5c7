"""What the benchmarks share for checking results and starting runs."""

import sys

import torch

RUN_MODULE = [sys.executable, "-m"]
# Overrides that let any preset train with no network.
EMBEDDED_TEXT = ("data.dataset=null", "data.subset=null", "data.tokenizer=null", "data.sample=true")


def require(holds: bool, failure: str) -> None:
    """Every check of a computed number goes through here, so that a rehearsal on the null device can turn them off."""
    if not holds:
        raise AssertionError(failure)


def check_same(actual: torch.Tensor, expected: torch.Tensor, share: float = 1e-3) -> None:
    """Rounding inside a rotation or a fused multiply-add may flip a rare near-tie."""
    differing = int((actual != expected).sum())
    require(differing <= share * actual.numel(), f"{differing} of {actual.numel()} values differ from the reference")
