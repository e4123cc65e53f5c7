"""A recipe worked out into reads of memory: which operands come from one read, and what is saved for backward."""

import functools
import itertools
from dataclasses import dataclass, replace
from enum import Enum, auto

from ifformats.kernels.spec import Spec
from ifformats.quantizers.ops import Read
from ifformats.recipe import Gemm, Recipe


class Saved(Enum):
    """What the forward pass saves of the input or the weight."""

    NOTHING = auto()
    ORIGINAL = auto()
    FORWARD_OPERAND = auto()
    # Made in the forward pass's read. This needs an operand without noise, since noise is new in each backward pass.
    BACKWARD_OPERAND = auto()


@dataclass(frozen=True)
class Route:
    """How the input or the weight reaches the forward GEMM, and then the one backward GEMM that needs it."""

    forward: Read
    saves: Saved
    backward: Read  # of the original or the forward operand, whichever was saved
    stays_rotated: bool = False  # the backward operand inherits the forward rotation, which must then be undone


@dataclass(frozen=True)
class Plan:
    input: Route
    weight: Route
    grad: Read
    forward_needs_key: bool
    backward_needs_key: bool

    @property
    def reads(self) -> dict[str, Read]:
        """Those that do any work, by the matrix that they read."""
        reads = {"gradient": self.grad}
        for name, route in (("input", self.input), ("weight", self.weight)):
            reads |= {name: route.forward, f"{name} again": route.backward}
        return {name: read for name, read in reads.items() if read.row or read.column}


def _specs(gemm: Gemm, number: int) -> list[Spec | None]:
    """Each operand has a noise stream of its own, and the two share one for their signs."""
    rotation = {"rotation": gemm.rotation, "fresh_signs": gemm.signs == "fresh", "sign_stream": 3 * number + 3}
    return [
        replace(quantizer.spec() if quantizer else Spec(), noise_stream=3 * number + side, **rotation)  # type: ignore[arg-type]
        if quantizer or gemm.rotation
        else None
        for side, quantizer in enumerate((gemm.left, gemm.right), 1)
    ]


def _route(
    names: tuple[str, str], forward: Spec | None, backward: Spec | None, requantize: bool, wanted: bool, packed: bool
) -> Route:
    alone, nothing = Read(forward, None, names), Read(names=names)
    if not wanted:
        return Route(alone, Saved.NOTHING, nothing)
    if forward and backward and forward.square and not forward.rotation:
        streams = {"noise_stream": backward.noise_stream, "sign_stream": backward.sign_stream}
        if replace(forward, **streams) == backward:  # type: ignore[arg-type]
            return Route(alone, Saved.FORWARD_OPERAND, nothing)  # Q(Wᵀ) = Q(W)ᵀ
    if requantize:
        return Route(alone, Saved.FORWARD_OPERAND, Read(None, backward, names), bool(forward and forward.rotation))
    if backward is None or backward.needs_key:
        return Route(alone, Saved.ORIGINAL, Read(None, backward, names))
    backward = replace(backward, packed=packed and bool(backward.candidates))
    return Route(Read(forward, backward, names), Saved.BACKWARD_OPERAND, nothing)


def plan_for(recipe: Recipe, dgrad: bool = True, wgrad: bool = True, saves_packed: bool = False) -> Plan:
    """`dgrad` and `wgrad` say whether the gradients of the input and of the weight are wanted."""
    (x, w), (dgrad_g, dgrad_w), (wgrad_g, wgrad_x) = (_specs(gemm, i) for i, gemm in enumerate(recipe.gemms.values()))
    return Plan(
        input=_route(("forward.input", "wgrad.input"), x, wgrad_x, recipe.wgrad.requantize, wgrad, saves_packed),
        weight=_route(("forward.weight", "dgrad.weight"), w, dgrad_w, recipe.dgrad.requantize, dgrad, saves_packed),
        grad=Read(dgrad_g if dgrad else None, wgrad_g if wgrad else None, ("dgrad.grad", "wgrad.grad")),
        forward_needs_key=any(spec and spec.needs_key for spec in (x, w)),
        backward_needs_key=any(spec and spec.needs_key for spec in (dgrad_g, dgrad_w, wgrad_g, wgrad_x)),
    )


@functools.lru_cache(maxsize=64)
def all_plans(recipe: Recipe) -> dict[tuple[bool, ...], Plan]:
    """By the options of `plan_for`. They are made beforehand, because `torch.compile` cannot trace the making."""
    return {options: plan_for(recipe, *options) for options in itertools.product((False, True), repeat=3)}
