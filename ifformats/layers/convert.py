"""`convert`: quantize a model's linear layers in place."""

import warnings
from typing import Any, TypeVar

from torch import nn

from ifformats.errors import InputError
from ifformats.layers.linear import QuantLinear
from ifformats.layers.selection import select_layers
from ifformats.quantizers.backends import check_backend
from ifformats.recipe import RecipeLike, load_recipe

Model = TypeVar("Model", bound=nn.Module)


def _keep_python_path(module: nn.Module, args: Any) -> None:
    """`TransformerEncoderLayer` skips its children's `forward` at inference, unless one of them has a hook."""


def _quantize_in_place(layer: nn.Linear) -> QuantLinear:
    # Changing the class keeps parameters, hooks, parametrizations and every reference to the layer.
    if not isinstance(layer, QuantLinear):
        kind = type(layer)
        layer.__class__ = QuantLinear if kind is nn.Linear else type(f"Quant{kind.__name__}", (QuantLinear, kind), {})
        assert isinstance(layer, QuantLinear)
        layer.noise_key = None
    return layer


def convert(model: Model, recipe: RecipeLike = "if4_hadamard", *, backend: str = "auto") -> Model:
    """Make every linear layer that the recipe does not exempt a `QuantLinear`. Returns the same model.

    Parameters and their state-dict keys stay as they are. Converting again replaces the earlier recipe.
    """
    recipe = load_recipe(recipe)
    check_backend(backend)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    attention = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    selected = select_layers(list(layers), recipe)
    unreachable = [name for name in selected if layers[name] in attention]
    selected = [name for name in selected if name not in unreachable]
    for name in selected:
        if type(layers[name]).forward not in (nn.Linear.forward, QuantLinear.forward) or "forward" in vars(
            layers[name]
        ):
            raise InputError(f"layer {name!r} has a forward of its own, which would be lost; add it to exempt.patterns")
    if unreachable:
        message = f"nn.MultiheadAttention never calls its layers, so its projections cannot be quantized: {unreachable}"
        if not selected:
            raise InputError(message)
        warnings.warn(message, stacklevel=2)

    for name, layer in layers.items():
        if name in selected:
            _quantize_in_place(layer).set_recipe(recipe, backend)
        elif isinstance(layer, QuantLinear):
            layer.set_recipe("bf16")
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and selected:
            module.register_forward_pre_hook(_keep_python_path)
        elif isinstance(module, nn.TransformerEncoder) and selected:
            module.use_nested_tensor = False
    return model
