"""Packed tensors in safetensors files."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ifformats.errors import InputError
from ifformats.files import replacing
from ifformats.formats import get_format
from ifformats.quantizers.ops import DTYPES
from ifformats.quantizers.packed import PackedTensor

FILE_VERSION = 1
_METADATA_KEY = "ifformats.packed"
_PARTS = ("codes", "scales", "tensor_scale")
_DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def _description(tensor: PackedTensor) -> dict[str, Any]:
    """What is needed to read the parts, with a checksum over both, since any bytes would decode to something."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    fields = {"format": tensor.format.to_dict(), "shape": list(tensor.shape), "dtype": dtype, "dim": tensor.dim}
    checksum = zlib.crc32(json.dumps(fields, sort_keys=True).encode())
    for part in _PARTS:
        checksum = zlib.crc32(getattr(tensor, part).flatten().numpy().data, checksum)
    return {**fields, "crc32": checksum}


def save_packed(tensors: Mapping[str, PackedTensor], path: str | os.PathLike[str]) -> None:
    """Write packed tensors by name. A file already at `path` is replaced only once the new one is whole."""
    if not isinstance(tensors, Mapping) or not all(isinstance(each, PackedTensor) for each in tensors.values()):
        raise InputError("save_packed takes a dict of what `quantize` returns, such as {'weight': q}")
    on_cpu = {name: tensor.to("cpu") for name, tensor in tensors.items()}
    header = {"version": FILE_VERSION, "tensors": {name: _description(tensor) for name, tensor in on_cpu.items()}}
    # Copies, since safetensors refuses two names for one storage.
    parts = {f"{name}.{part}": getattr(tensor, part).clone() for name, tensor in on_cpu.items() for part in _PARTS}
    try:
        with replacing(Path(path)) as partial:
            partial.write_bytes(save(parts, metadata={_METADATA_KEY: json.dumps(header)}))
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write {path}: {error}") from error


def _read_tensor(file: Any, name: str, description: dict[str, Any]) -> PackedTensor:
    try:
        codes, scales, tensor_scale = (file.get_tensor(f"{name}.{part}") for part in _PARTS)
        format, dtype = get_format(description["format"]), _DTYPES_BY_NAME[description["dtype"]]
        shape = torch.Size(description["shape"])
        tensor = PackedTensor(codes, scales, tensor_scale, format, shape, dtype, description["dim"])
    except (InputError, SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"tensor {name!r} does not match its description: {error}") from error
    if _description(tensor) != description:
        raise InputError(f"tensor {name!r} does not match its checksum")
    return tensor


def load_packed(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> dict[str, PackedTensor]:
    """Read what `save_packed` wrote. A file holds its formats' definitions, so users' own formats load anywhere."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _METADATA_KEY not in metadata:
                raise InputError("it was not written by save_packed")
            header = json.loads(metadata[_METADATA_KEY])
            if header["version"] != FILE_VERSION:
                raise InputError(f"its format version is {header['version']}; this release reads {FILE_VERSION}")
            return {name: _read_tensor(file, name, each).to(device) for name, each in header["tensors"].items()}
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot load packed tensors from {path}: {error}") from error
