"""The table of opcodes. A pattern must match a whole opcode, so that no modifier is ever ignored."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from tests.simulated_gpu.ptxsim.errors import Unsupported
from tests.simulated_gpu.ptxsim.floats import Array
from tests.simulated_gpu.ptxsim.parser import Instruction
from tests.simulated_gpu.ptxsim.threads import Threads

Handler = Callable[[Threads, Instruction], None]
Builder = Callable[..., Handler]
_BUILDERS: list[tuple[re.Pattern[str], Builder]] = []


def opcode(pattern: str) -> Callable[[Builder], Builder]:
    """Registers a function that turns the pattern's groups into a handler."""

    def register(builder: Builder) -> Builder:
        _BUILDERS.append((re.compile(pattern), builder))
        return builder

    return register


@functools.cache
def handler_for(name: str) -> Handler:
    for pattern, builder in _BUILDERS:
        if match := pattern.fullmatch(name):
            return builder(*match.groups())
    raise Unsupported(f"the instruction {name}")


def dtype_of(kind: str) -> np.dtype:
    """For "pred", "s32" and so on. Floats are handled as their bits."""
    if kind == "pred":
        return np.dtype(np.bool_)
    return np.dtype(f"{'i' if kind[0] == 's' else 'u'}{int(kind.lstrip('bsuf')) // 8}")


def elementwise(
    function: Callable[..., Array], kinds: Sequence[str], moved: int = 0, on_shadows: Callable[..., Array] | None = None
) -> Handler:
    """The handler for `destination, source, ...`, where the sources have these types.

    The function only moves or selects the bits of its first `moved` sources, and so does the same to their shadows,
    unless `on_shadows` says what becomes of those. Any other undefined source makes the whole result undefined.
    """
    types = [(1 if kind == "pred" else 8 * dtype_of(kind).itemsize, dtype_of(kind)) for kind in kinds]

    def run(threads: Threads, instruction: Instruction) -> None:
        destination, *sources = instruction.operands
        if len(sources) != len(types):
            raise Unsupported(f"{len(sources)} sources")
        values = [threads.read(source, bits).view(dtype) for source, (bits, dtype) in zip(sources, types, strict=True)]
        shadow = threads.undefined(*sources)
        if shadow is not None and moved:
            shadows = [threads.shadow(sources[i], types[i][0]).view(types[i][1]) for i in range(moved)]
            shadow = (on_shadows or function)(*shadows, *values[moved:])
            if (steered_blindly := threads.undefined(*sources[moved:])) is not None:
                shadow = np.where(steered_blindly, ~np.zeros_like(shadow), shadow)
        threads.write(destination, function(*values), shadow)

    return run
