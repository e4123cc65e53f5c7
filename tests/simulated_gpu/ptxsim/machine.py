"""Control flow: running a kernel over its grid."""

import math

import numpy as np

from tests.simulated_gpu.ptxsim import float_ops, integer_ops, tensor_ops, transfer_ops  # noqa: F401  (they fill the table of opcodes)
from tests.simulated_gpu.ptxsim.errors import Fault, Unsupported
from tests.simulated_gpu.ptxsim.floats import Array
from tests.simulated_gpu.ptxsim.opcodes import handler_for
from tests.simulated_gpu.ptxsim.parser import Kernel
from tests.simulated_gpu.ptxsim.threads import Launch, Threads

_THREADS_AT_ONCE = 2048
_BARRIERS = ("bar.sync", "barrier.sync", "barrier.sync.aligned", "barrier.cta.sync.aligned")


def _barrier(threads: Threads, elsewhere: list[Array]) -> None:
    size = threads.launch.threads
    arrived = np.bincount(threads.program[threads.selected], minlength=threads.count // size) > 0
    if any((arrived & others.reshape(-1, size).any(1)).any() for others in elsewhere):
        raise Unsupported("a barrier that a program's threads reach by different paths")
    threads.shared.barrier(arrived)


def _run_programs(kernel: Kernel, threads: Threads) -> None:
    """Threads that branch apart wait their turn. The earliest go first, so that they meet again."""
    waiting = {0: np.ones(threads.count, np.bool_)}

    def send(position: int, who: Array) -> None:
        if who.any():
            waiting[position] = waiting.get(position, False) | who

    while waiting:
        position = min(waiting)
        here, instruction = waiting.pop(position), kernel.instructions[position]
        try:
            acting = here
            if instruction.guard is not None:
                threads.active, acting = here, here & threads.read(instruction.guard, 1)
                threads.require_defined("a guard", instruction.guard)
            threads.active = None if acting.all() else acting
            if instruction.opcode in ("bra", "bra.uni"):
                send(kernel.labels[str(instruction.operands[0])], acting)
                here = here & ~acting
            elif instruction.opcode in ("ret", "exit"):
                here = here & ~acting
            elif instruction.opcode in _BARRIERS and instruction.operands == (0,):
                _barrier(threads, [*waiting.values(), here & ~acting])
            else:
                handler = handler_for(instruction.opcode)
                if threads.active is None or acting.any():
                    handler(threads, instruction)
        except (Fault, Unsupported) as error:
            raise type(error)(f"{kernel.name}: {error}, in `{instruction.text[:200]}`") from None
        send(position + 1, here)


def run(kernel: Kernel, launch: Launch) -> None:
    programs, step = math.prod(launch.grid), max(_THREADS_AT_ONCE // launch.threads, 1)
    with np.errstate(all="ignore"):
        for first in range(0, programs, step):
            _run_programs(kernel, Threads(launch, range(first, min(first + step, programs))))
