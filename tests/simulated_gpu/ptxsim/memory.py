"""Global and shared memory, with checks of bounds, alignment and races. An access is an address for each thread."""

import ctypes
from dataclasses import dataclass

import numpy as np

from tests.simulated_gpu.ptxsim.errors import Fault
from tests.simulated_gpu.ptxsim.floats import Array
from tests.simulated_gpu.ptxsim.parser import SHARED_BASE

_NOBODY, _SEVERAL = -1, -2


@dataclass(frozen=True)
class View:
    """Host memory that a kernel may touch, as NumPy would describe it: strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def end(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.address + last + self.itemsize


def _check_alignment(address: Array, size: int) -> None:
    if (misaligned := address % size != 0).any():
        raise Fault(f"a {size}-byte access at the misaligned address {address[misaligned][0]:#x}")


class _Region:
    def __init__(self, views: list[View]) -> None:
        self.start, self.end = views[0].address, max(view.end for view in views)
        size = self.end - self.start
        self.data = np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(self.start))
        self.owned = np.zeros(size, np.bool_)
        self.writer = np.zeros(size, np.uint8)  # 0, or which program wrote the byte, modulo 255
        for view in views:
            shape, strides = (*view.shape, view.itemsize), (*view.strides, 1)
            np.lib.stride_tricks.as_strided(self.owned[view.address - self.start :], shape, strides)[...] = True


class GlobalMemory:
    """Only the elements of the arguments are in bounds; the gaps of a strided tensor are not."""

    def __init__(self, views: list[View]) -> None:
        overlapping: list[list[View]] = []
        for view in sorted(views, key=lambda view: view.address):
            if not overlapping or view.address >= max(other.end for other in overlapping[-1]):
                overlapping.append([])
            overlapping[-1].append(view)
        self._regions = list(map(_Region, overlapping))

    def _locate(self, address: Array, size: int, program: Array) -> tuple[_Region, Array]:
        _check_alignment(address, size)
        low, high = int(address.min()), int(address.max()) + size
        region = next((each for each in self._regions if each.start <= low and high <= each.end), None)
        if region is None:
            raise Fault(f"global addresses {low:#x} to {high:#x} are not inside one argument")
        index = (address - region.start)[:, None] + np.arange(size)
        if not region.owned[index].all():
            raise Fault("a global access falls between the elements of a strided argument")
        writer = region.writer[index]
        if ((writer != 0) & (writer != program[:, None] % 255 + 1)).any():
            raise Fault("race: another program of this launch wrote these global bytes")
        return region, index

    def load(self, address: Array, size: int, program: Array) -> Array:
        region, index = self._locate(address, size, program)
        return region.data[index]

    def store(self, address: Array, data: Array, program: Array, atomic: bool = False) -> None:
        region, index = self._locate(address, data.shape[1], program)
        region.data[index] = data
        if (region.data[index] != data).any():
            raise Fault("race: two threads store different values at one global address")
        if not atomic:
            region.writer[index] = program[:, None] % 255 + 1


class SharedMemory:
    """That of several programs. Two warps race if they meet at a byte between barriers, and one changes it."""

    def __init__(self, programs: int, size: int, last_store_wins: bool) -> None:
        self._size, self._last_store_wins = size, last_store_wins
        self._data = np.zeros(programs * size, np.uint8)
        self._shadow = np.full(programs * size, 0xFF, np.uint8)
        self._writer, self._reader = np.full((2, programs * size), _NOBODY, np.int8)

    def _locate(self, address: Array, size: int, program: Array) -> Array:
        _check_alignment(address, size)
        if address.min() < SHARED_BASE or address.max() + size > SHARED_BASE + self._size:
            raise Fault(f"a shared access outside the program's {self._size} bytes")
        return (address - SHARED_BASE + program * self._size)[:, None] + np.arange(size)

    @staticmethod
    def _by_another(users: Array, warp: Array) -> Array:
        return (users != _NOBODY) & (users != warp[:, None])

    def load(self, address: Array, size: int, program: Array, warp: Array) -> tuple[Array, Array]:
        """The bytes, and their undefined bits."""
        index = self._locate(address, size, program)
        if self._by_another(self._writer[index], warp).any():
            raise Fault("race: a shared read of what another warp wrote since the last barrier")
        earlier = self._by_another(self._reader[index], warp)
        self._reader[index] = warp[:, None]
        self._reader[index[earlier | (self._reader[index] != warp[:, None])]] = _SEVERAL
        return self._data[index], self._shadow[index]

    def store(self, address: Array, data: Array, shadow: Array, program: Array, warp: Array) -> None:
        index = self._locate(address, data.shape[1], program)
        in_use = self._by_another(self._reader[index], warp) | self._by_another(self._writer[index], warp)
        if (in_use & (self._data[index] != data)).any():
            raise Fault("race: a shared write to what another warp used since the last barrier")
        self._data[index], self._shadow[index], self._writer[index] = data, shadow, warp[:, None]
        if not self._last_store_wins:
            self._shadow[index[self._data[index] != data]] = 0xFF

    def barrier(self, arrived: Array) -> None:
        for users in (self._reader, self._writer):
            users.reshape(len(arrived), -1)[arrived] = _NOBODY
