"""Loads, stores, atomics, and exchanges between the threads of a warp."""

import numpy as np

from tests.simulated_gpu.ptxsim.errors import Unsupported
from tests.simulated_gpu.ptxsim.floats import Array
from tests.simulated_gpu.ptxsim.opcodes import Handler, dtype_of, opcode
from tests.simulated_gpu.ptxsim.parser import Address, Instruction, Operand, as_tuple
from tests.simulated_gpu.ptxsim.threads import Threads

_SPACE = r"(global|shared)(?:::cta)?(?:\.nc|\.c[ag]|\.L1::evict_\w+)*(?:\.v[24])?\.([bsuf](?:8|16|32|64))"
_ORDERING = r"(?:\.(?:gpu|cta|sys|relaxed|acquire|release|acq_rel))*"
_COMBINERS = {"add": np.add, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or}


def _count(threads: Threads, instruction: Instruction, who: Array, address: Array, size: int) -> None:
    if threads.launch.traffic is not None:
        traffic = threads.launch.traffic[instruction.opcode]
        (traffic.add_global if ".global" in instruction.opcode else traffic.add_shared)(who, address, size)


def _gather(threads: Threads, registers: tuple[Operand, ...], bits: int) -> list[Array]:
    """The values and the shadows, as [selected threads, registers]."""
    readers = (threads.read, threads.shadow)
    return [np.stack([read(register, bits) for register in registers], 1)[threads.selected] for read in readers]


def _scatter(threads: Threads, registers: tuple[Operand, ...], values: Array, shadows: Array) -> None:
    full = np.zeros((2, len(registers), threads.count), values.dtype)
    full[:, :, threads.selected] = values.T, shadows.T
    for register, value, shadow in zip(registers, *full, strict=True):
        threads.write(register, value, shadow)


@opcode(r"ld\.param(?:::entry)?\.([bsuf](?:8|16|32|64))")
def _load_parameter(kind: str) -> Handler:
    dtype = dtype_of(kind)

    def run(threads: Threads, instruction: Instruction) -> None:
        destination, place = instruction.operands
        if not isinstance(place, Address) or not isinstance(place.base, str):
            raise Unsupported("a computed parameter address")
        value = threads.launch.parameters[place.base] >> 8 * place.offset
        threads.write(destination, threads.read(value, 8 * dtype.itemsize).view(dtype))

    return run


@opcode(rf"ld\.{_SPACE}")
def _load(space: str, kind: str) -> Handler:
    dtype = dtype_of(kind)

    def run(threads: Threads, instruction: Instruction) -> None:
        registers, who = as_tuple(instruction.operands[0]), threads.selected
        address, size = threads.address(instruction.operands[1])[who], dtype.itemsize * len(registers)
        if space == "global":
            data = threads.launch.memory.load(address, size, threads.global_program[who])
            shadow = np.zeros_like(data)
        else:
            data, shadow = threads.shared.load(address, size, threads.program[who], threads.warp[who])
        _scatter(threads, registers, data.view(dtype), shadow.view(dtype))
        _count(threads, instruction, who, address, size)

    return run


@opcode(rf"st\.{_SPACE}")
def _store(space: str, kind: str) -> Handler:
    size = dtype_of(kind).itemsize

    def run(threads: Threads, instruction: Instruction) -> None:
        registers, who = as_tuple(instruction.operands[1]), threads.selected
        address = threads.address(instruction.operands[0])[who]
        data, shadow = (each.view(np.uint8) for each in _gather(threads, registers, 8 * size))
        if space == "global":
            threads.require_defined("a stored value", *registers, bits=8 * size)
            threads.launch.memory.store(address, data, threads.global_program[who])
        else:
            threads.shared.store(address, data, shadow, threads.program[who], threads.warp[who])
        _count(threads, instruction, who, address, data.shape[1])

    return run


@opcode(rf"(?:atom|red)\.global{_ORDERING}\.(add|min|max|and|or)\.([bsu](?:32|64))")
def _atomic(name: str, kind: str) -> Handler:
    dtype = dtype_of(kind)

    def run(threads: Threads, instruction: Instruction) -> None:
        destination, place, source = ("_", *instruction.operands)[-3:]
        address, memory = threads.address(place), threads.launch.memory
        value, before = threads.read(source, 8 * dtype.itemsize).view(dtype), np.zeros(threads.count, dtype)
        threads.require_defined("an atomic's value", source)
        for who in threads.selected[:, None]:
            before[who] = memory.load(address[who], dtype.itemsize, threads.global_program[who]).view(dtype)[0]
            after = _COMBINERS[name](before[who], value[who]).view(np.uint8)[None]
            memory.store(address[who], after, threads.global_program[who], atomic=True)
        threads.write(destination, before)

    return run


def _require_full_mask(threads: Threads, mask: Operand) -> None:
    threads.require_whole_warps()
    if (threads.read(mask, 32) != 2**32 - 1).any():
        raise Unsupported("a mask of part of a warp")


@opcode(r"shfl\.sync\.(bfly|idx|up|down)\.b32")
def _shuffle(mode: str) -> Handler:
    def run(threads: Threads, instruction: Instruction) -> None:
        destination, source, distance, control, mask = instruction.operands
        _require_full_mask(threads, mask)
        lane, step, packed = threads.lane, threads.read(distance, 32) & 31, threads.read(control, 32)
        segment = packed >> 8 & 31
        bound = (lane & segment) | (packed & 31 & ~segment)
        choices = {"bfly": lane ^ step, "idx": lane & segment | step & ~segment, "up": lane - step, "down": lane + step}
        other = choices[mode]
        origin = threads.index + np.where(other >= bound if mode == "up" else other <= bound, other - lane, 0)
        value = threads.read(source, 32)
        threads.require_defined("a shuffle's lane", distance, control)
        threads.write(destination, value[origin], threads.shadow(source, 32)[origin])

    return run


@opcode(r"redux\.sync\.(add|min|max|and|or)\.([bsu]32)")
def _reduce_warp(name: str, kind: str) -> Handler:
    def run(threads: Threads, instruction: Instruction) -> None:
        destination, source, mask = instruction.operands
        _require_full_mask(threads, mask)
        values = threads.read(source, 32).view(dtype_of(kind)).reshape(-1, 32)
        total, undefined = _COMBINERS[name].reduce(values, 1, values.dtype), threads.shadow(source, 32).reshape(-1, 32)
        threads.write(destination, total.repeat(32), undefined.any(1).repeat(32))

    return run


@opcode(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared(?:::cta)?\.b16")
def _move_matrices(direction: str, how_many: str, transposed: str | None) -> Handler:
    """Lane 8m + r addresses row r of 8×8 matrix m. Lane 4r + c holds that row's pair c in register m."""
    count = int(how_many)

    def to_lanes(rows: Array) -> Array:
        matrices = rows.view(np.uint16).reshape(-1, count, 8, 8)
        matrices = matrices.swapaxes(2, 3) if transposed else matrices
        return matrices.reshape(-1, count, 32, 2).swapaxes(1, 2).reshape(-1, 2 * count).copy().view(np.uint32)

    def to_rows(lanes: Array) -> Array:
        matrices = lanes.view(np.uint16).reshape(-1, 32, count, 2).swapaxes(1, 2).reshape(-1, count, 8, 8)
        return (matrices.swapaxes(2, 3) if transposed else matrices).reshape(-1, 8).copy().view(np.uint8)

    def run(threads: Threads, instruction: Instruction) -> None:
        threads.require_whole_warps()
        operand, place = instruction.operands[:: 1 if direction == "ld" else -1]
        registers, holders = as_tuple(operand), threads.selected
        who = holders[threads.lane[holders] < 8 * count]
        address, owner = threads.address(place)[who], (threads.program[who], threads.warp[who])
        if direction == "ld":
            data, shadow = map(to_lanes, threads.shared.load(address, 16, *owner))
            _scatter(threads, registers, data, shadow)
        else:
            data, shadow = map(to_rows, _gather(threads, registers, 32))
            threads.shared.store(address, data, shadow, *owner)
        _count(threads, instruction, who, address, 16)

    return run


@opcode(r"bar\.warp\.sync|fence\.proxy\.async(?:\.shared::cta)?")
def _already_ordered() -> Handler:
    """A warp's threads run in step here, and nothing is asynchronous."""
    return lambda threads, instruction: None
