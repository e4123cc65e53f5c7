"""A scheme: what happens to the two operands of each linear layer at inference."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from ifformats.errors import InputError, unknown
from ifformats.formats import get_format
from ifformats.kernels.spec import Rounding
from ifformats.quantizers.quantizer import Quantizer
from ifformats.recipe import Gemm, Recipe, load_recipe

METHODS = ("rotate", "search", "smooth", "gptq", "weight-only")


@dataclass(frozen=True)
class Scheme:
    name: str
    gemm: Gemm  # left: the activations; right: the weights
    per_token: bool = True  # each token has a tensor scale of its own
    smooth: bool = False
    gptq: bool = False

    @property
    def calibrates(self) -> bool:
        return self.smooth or self.gptq

    def to_dict(self) -> dict[str, Any]:
        forward = Recipe(self.name, self.gemm).to_dict()["forward"]
        return {**vars(self), "gemm": forward}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Scheme":
        return cls(**{**saved, "gemm": load_recipe({"forward": saved["gemm"]}).forward})


def parse_scheme(text: str, methods: Collection[str] = (), rotation_size: int = 0, per_token: bool = True) -> Scheme:
    """`text` is a format and any of `METHODS`, joined by "+". A rotation spans one group unless its size is given."""
    name, *own = (part.strip() for part in text.split("+"))
    format = get_format(name)
    chosen = {*own, *methods}
    for method in chosen - set(METHODS):
        raise unknown("method", method, METHODS)
    quantizer = Quantizer(format, search="search" in chosen)
    rotation = (rotation_size or max(format.group, 16)) if "rotate" in chosen else 0
    gemm = Gemm(None if "weight-only" in chosen else quantizer, quantizer, rotation)
    label = "+".join([name, *(method for method in METHODS if method in chosen)])
    return Scheme(label, gemm, per_token, smooth="smooth" in chosen, gptq="gptq" in chosen)


def scheme_of_recipe(recipe: Recipe, per_token: bool = True) -> Scheme | None:
    """A training recipe's forward pass, without its randomness. None if that pass quantizes nothing."""
    forward = recipe.forward
    if not forward.quantizers:
        return None
    left, right = (
        replace(each, rounding=Rounding.NEAREST, headroom=None) if each and each.rounding != Rounding.NEAREST else each
        for each in (forward.left, forward.right)
    )
    if left and per_token:  # a square group would span 16 tokens
        left = replace(left, square=False)
    return Scheme(recipe.name, Gemm(left, right, forward.rotation, center=forward.center), per_token)


def check_calibration(schemes: Collection[Scheme], has_text: bool) -> None:
    for scheme in schemes:
        if scheme.calibrates and not has_text:
            raise InputError(f"{scheme.name} learns from text; name some with --calibration FILE")
