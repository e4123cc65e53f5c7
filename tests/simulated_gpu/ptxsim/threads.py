"""The state of a few programs (CTAs) that run in step. A register is an array with an entry for each thread."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tests.simulated_gpu.ptxsim.errors import Fault, Unsupported
from tests.simulated_gpu.ptxsim.floats import Array
from tests.simulated_gpu.ptxsim.memory import GlobalMemory, SharedMemory
from tests.simulated_gpu.ptxsim.parser import Address, Operand, Register
from tests.simulated_gpu.ptxsim.traffic import Traffic


@dataclass(frozen=True)
class Leeway:
    """What the ISA leaves open. A kernel that is right must be right under every choice."""

    approx_error: int = 0  # added to the last place of rcp.approx, div.full and ex2.approx where they are inexact
    contract: bool = False  # fuse every mul and add that ptxas may fuse
    truncating_dots: bool = True  # accumulate as tensor cores have been measured to, rather than exactly
    last_store_wins: bool = False  # otherwise, unequal values stored at once to one shared address are undefined


@dataclass(frozen=True)
class Launch:
    arch: int
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    parameters: dict[str, int]
    memory: GlobalMemory
    leeway: Leeway
    traffic: defaultdict[str, Traffic] | None


class Threads:
    """Using an undefined value is no fault, as compilers do it. It spreads, and faults where it would show.

    A value's shadow is a word of the same size whose set bits are the undefined ones.
    """

    def __init__(self, launch: Launch, programs: range) -> None:
        self.launch = launch
        self.count = len(programs) * launch.threads
        self.index = np.arange(self.count)
        self.program, thread = np.divmod(self.index, launch.threads)
        self.warp, self.lane = np.divmod(thread, 32)
        self.global_program = self.program + programs.start
        self.shared = SharedMemory(len(programs), launch.shared_bytes, launch.leeway.last_store_wins)
        self.active: Array | None = None  # None for all
        self.factors: dict[str, tuple[Array, Array]] = {}  # of the products that may yet be fused
        self._shadows: dict[str, Array] = {}  # only those that are not all zero

        special = {"%laneid": self.lane}
        places = np.unravel_index(self.global_program, launch.grid, order="F")
        for axis, place, size in zip("xyz", places, launch.grid, strict=True):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": np.array(size)}
            special[f"%tid.{axis}"] = thread * (axis == "x")
            special[f"%ntid.{axis}"] = np.array(launch.threads if axis == "x" else 1)
        self._registers = {name: self._for_all(value.astype(np.uint32)) for name, value in special.items()}

    def _for_all(self, value: Array) -> Array:
        return value if value.shape == (self.count,) else np.broadcast_to(value, self.count)

    def _stored(self, register: Register) -> Array:
        if register.name not in self._registers:
            self._registers[register.name] = np.zeros(self.count, word_type(register.bits))
            self._shadows[register.name] = ~self._registers[register.name]
        return self._registers[register.name]

    def read(self, operand: Operand, bits: int) -> Array:
        """The operand's low bits, unsigned."""
        if isinstance(operand, int):
            return np.full(self.count, operand % 2**bits, word_type(bits))
        if not isinstance(operand, Register) or operand.bits < bits:
            raise Unsupported(f"reading {bits} bits of {operand}")
        value = self._stored(operand)
        return ~value if operand.negated else value if operand.bits == bits else value.astype(word_type(bits))

    def undefined(self, *operands: Operand) -> Array | None:
        """The threads in which any of these operands, which have been read, is undefined. None if there are none."""
        masks = [self._shadows[o.name] != 0 for o in operands if isinstance(o, Register) and o.name in self._shadows]
        return np.logical_or.reduce(masks) if masks else None

    def shadow(self, operand: Operand, bits: int) -> Array:
        if isinstance(operand, Register) and operand.name in self._shadows:
            return self._shadows[operand.name].astype(word_type(bits))
        return np.zeros(self.count, word_type(bits))

    def require_defined(self, what: str, *operands: Operand, bits: int = 64) -> None:
        if self.undefined(*operands) is not None and any(self.shadow(o, bits)[self.selected].any() for o in operands):
            raise Fault(f"{what} comes from an uninitialised register or shared memory, or from a race")

    def write(self, register: Operand, value: Array, shadow: Array | None = None) -> None:
        """A wider register takes the value extended as its dtype asks. A boolean shadow stands for whole words."""
        if register == "_":
            return
        if not isinstance(register, Register) or max(register.bits, 8) < 8 * value.itemsize:
            raise Unsupported(f"writing {value.dtype} to {register}")
        value = value.astype(word_type(register.bits), copy=False)
        if shadow is not None:
            shadow = (-shadow.astype(np.int8) if shadow.dtype == np.bool_ else shadow).astype(value.dtype)
        if self.active is not None:
            value = np.where(self.active, value, self._stored(register))
            before = self.shadow(register, register.bits)
            shadow = np.where(self.active, np.zeros_like(before) if shadow is None else shadow, before)
        self._registers[register.name] = value
        self.factors.pop(register.name, None)
        if shadow is not None and shadow.any():
            self._shadows[register.name] = shadow
        else:
            self._shadows.pop(register.name, None)

    @property
    def selected(self) -> Array:
        return self.index if self.active is None else self.index[self.active]

    def address(self, operand: Operand) -> Array:
        if not isinstance(operand, Address):
            raise Unsupported(f"the address {operand}")
        bits = operand.base.bits if isinstance(operand.base, Register) else 32
        address = self.read(operand.base, bits) + word_type(bits).type(operand.offset % 2**bits)
        self.require_defined("an address", operand.base)
        return address.astype(np.int64)

    def require_whole_warps(self) -> None:
        if self.active is not None and (self.active != np.repeat(self.active[::32], 32)).any():
            raise Unsupported("a warp-wide instruction in part of a warp")


_WORDS = {1: np.dtype(np.bool_)} | {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}


def word_type(bits: int) -> np.dtype:
    return _WORDS[bits]
