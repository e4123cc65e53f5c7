"""A stand-in for Triton's CUDA driver. Specializing, binding and compiling stay Triton's; the launch is emulated."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from tests.simulated_gpu.ptxsim import machine
from tests.simulated_gpu.ptxsim.errors import Fault, Unsupported
from tests.simulated_gpu.ptxsim.memory import GlobalMemory, View
from tests.simulated_gpu.ptxsim.parser import parse
from tests.simulated_gpu.ptxsim.threads import Launch, Leeway
from tests.simulated_gpu.ptxsim.traffic import Traffic

_SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_Place = tuple[int, ...]


@dataclass(frozen=True)
class Record:
    """One launch."""

    metadata: Any
    grid: tuple[int, int, int]
    traffic: dict[str, Traffic] | None

    def file(self, suffix: str) -> Path:
        """The path of the kernel's "ptx", "cubin", "ttgir" and so on."""
        return _cached_file(self.metadata, suffix)


def _cached_file(metadata: Any, suffix: str) -> Path:
    return Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.{suffix}"))


def _leaves(types: tuple[Any, ...], values: Any, path: _Place = ()) -> Iterator[tuple[_Place, str, Any]]:
    if len(types) != len(values):
        raise Fault(f"{len(values)} arguments for a kernel compiled for {len(types)}")
    for index, (kind, value) in enumerate(zip(types, values, strict=True)):
        if isinstance(kind, tuple):
            yield from _leaves(kind, value, (*path, index))
        else:
            yield (*path, index), kind, value


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _bits_of(kind: str, value: Any) -> int:
    if kind[0] == "*":
        if not torch.is_tensor(value) or triton.runtime.jit.mangle_type(value) != kind:
            raise Fault(f"{getattr(value, 'dtype', value)} for a kernel compiled for {kind}")
        return value.data_ptr()
    if kind == "fp32":
        return int.from_bytes(struct.pack("<f", value), "little")
    if kind[0] not in "iu":
        raise Unsupported(f"an argument of type {kind}")
    bits = int(kind[1:])
    lowest = -(2 ** (bits - 1)) if kind[0] == "i" and bits > 1 else 0
    if not isinstance(value, int) or not lowest <= value < lowest + 2**bits:
        raise Fault(f"{value!r} for a kernel compiled for {kind}")
    return value


def _view(tensor: torch.Tensor) -> View:
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return View(tensor.data_ptr(), tuple(tensor.shape), strides, tensor.itemsize)


class _Launcher:
    """Unlike the real one, it checks that the arguments are what the kernel was specialized for."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._source, self._metadata = source, metadata
        self._kernel = parse(_cached_file(metadata, "ptx").read_text())

    def _bind(self, arguments: tuple[Any, ...]) -> tuple[list[int], list[View]]:
        words, views = [], []
        for path, kind, value in _leaves(tuple(self._source.signature.values()), arguments):
            name = f"{self._kernel.name}: argument {self._source.fn.arg_names[path[0]]}"
            if kind == "constexpr":
                if _unwrapped(value) != _unwrapped(self._source.constants[path]):
                    raise Fault(f"{name} is {value!r}, but was compiled in as {self._source.constants[path]!r}")
                continue
            words.append(_bits_of(kind, value))
            if words[-1] % dict(self._source.attrs.get(path, [])).get("tt.divisibility", 1):
                raise Fault(f"{name} is not the multiple of 16 that the kernel was compiled for")
            if torch.is_tensor(value) and value.numel():
                views.append(_view(value))
        return words, views

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        gpu, metadata, grid = triton.runtime.driver.active, self._metadata, (x, y, z)
        if any(size > limit for size, limit in zip(grid, _LARGEST_GRID, strict=True)):
            raise Fault(f"the grid {grid} is too large")
        if metadata.target.arch != gpu.arch:
            raise Fault(f"a kernel for sm_{metadata.target.arch} was launched on sm_{gpu.arch}")
        if metadata.global_scratch_size or metadata.num_ctas != 1:
            raise Unsupported("scratch memory and clusters")
        words, views = self._bind(rest[6:])  # after the stream, the function, two kinds of metadata and two hooks
        parameters = dict(zip(self._kernel.parameters, [*words, 0, 0], strict=True))  # two scratch pointers end it
        traffic: defaultdict[str, Traffic] | None = defaultdict(Traffic) if gpu.count_traffic else None
        threads, memory = 32 * metadata.num_warps, GlobalMemory(views)
        launch = Launch(gpu.arch, grid, threads, metadata.shared, parameters, memory, gpu.leeway, traffic)
        machine.run(self._kernel, launch)
        gpu.launches.append(Record(metadata, grid, traffic))


@dataclass
class EmulatedGpu:
    """`leeway` and `count_traffic` may be changed between launches."""

    arch: int
    leeway: Leeway = field(default_factory=Leeway)
    count_traffic: bool = False
    launches: list[Record] = field(default_factory=list)
    launcher_cls = _Launcher

    @property
    def utils(self) -> "EmulatedGpu":
        return self

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps one cache of kernels for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": _SHARED_KIB[self.arch] * 1024}

    def load_binary(self, name: str, *details: Any) -> tuple[str, str, int, int, int]:
        """Module, function, registers, spills, most threads."""
        return name, name, 0, 0, 1024

    def unload_module(self, module: str) -> None:
        pass


@contextmanager
def emulate(arch: int = 90, **options: Any) -> Iterator[EmulatedGpu]:
    """Meanwhile Triton kernels take CPU tensors, compile for `arch`, and run in the emulator.

    If no driver was active before, this one stays so: Triton asks it to unload kernels as late as at exit.
    """
    if triton.knobs.runtime.interpret:
        raise Unsupported("TRITON_INTERPRET is set, so Triton compiles nothing")
    drivers, gpu = triton.runtime.driver, EmulatedGpu(arch, **options)
    before = drivers._active
    drivers.set_active(gpu)
    try:
        yield gpu
    finally:
        drivers.set_active(before or gpu)
