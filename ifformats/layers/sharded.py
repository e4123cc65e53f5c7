"""Tensor parallelism: each rank multiplies its own shard, with the tensor scales of the whole tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ifformats.errors import InputError
from ifformats.layers.function import ProcessGroups


def sharded_linear(multiply: Callable[..., torch.Tensor], x: Any, w: Any, bias: Any, alignment: int) -> torch.Tensor:
    """`x`, `w` and `bias` are DTensors on a one-dimensional mesh, and so is the result."""
    mesh, placement = w.device_mesh, w.placements[0]
    if mesh.ndim != 1 or not placement.is_shard():
        raise InputError(f"a quantized layer's weight can be sharded by rows or by columns, not as {w.placements}")
    size, ranks = w.shape[placement.dim], mesh.size()
    if size % (ranks * alignment):
        raise InputError(
            f"{size} features over {ranks} ranks would split a group; use a multiple of {ranks * alignment} features"
        )
    group, features = mesh.get_group().group_name, Shard(x.ndim - 1)
    if placement.dim == 0:
        local = x.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        y = multiply(
            local, w.to_local(), None if bias is None else bias.to_local(), ProcessGroups(weight=group, grad=group)
        )
        return DTensor.from_local(y, mesh, [features], run_check=False)
    own_bias = None
    if bias is not None and bias.placements[0].is_partial():  # centring gives each rank a part of its own to add
        own_bias, bias = bias.to_local(grad_placements=[Replicate()]), None
    y = multiply(
        x.redistribute(mesh, [features]).to_local(), w.to_local(), own_bias, ProcessGroups(input=group, weight=group)
    )
    partial = DTensor.from_local(y, mesh, [Partial()], run_check=False)
    return partial if bias is None else partial.redistribute(mesh, [Replicate()]) + bias
