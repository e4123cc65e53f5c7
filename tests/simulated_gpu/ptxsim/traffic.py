"""What accesses would cost: 32-byte sectors of global memory, and passes through shared memory's 32 banks."""

from dataclasses import dataclass

import numpy as np

from tests.simulated_gpu.ptxsim.floats import Array


@dataclass
class Traffic:
    """The totals for one opcode. `cost` is `ideal` if it is coalesced, or free of bank conflicts."""

    requests: int = 0
    cost: int = 0
    ideal: int = 0

    def add_global(self, thread: Array, address: Array, size: int) -> None:
        warp = thread // 32
        distinct = np.unique(np.stack([warp, address]), axis=1)[0]
        useful_bytes = np.unique(distinct, return_counts=True)[1] * size
        self.requests += len(useful_bytes)
        self.cost += np.unique(np.stack([warp, address // 32]), axis=1).shape[1]
        self.ideal += int((-(-useful_bytes // 32)).sum())

    def add_shared(self, thread: Array, address: Array, size: int) -> None:
        words = max(size // 4, 1)
        phase = np.repeat(thread // (32 // words), words)  # wide accesses are served by the half or quarter warp
        word = (address[:, None] // 4 + np.arange(words)).ravel()
        phase, word = np.unique(np.stack([phase, word]), axis=1)
        depth = np.bincount(phase * 32 + word % 32, minlength=32 * (phase.max() + 1)).reshape(-1, 32).max(1)
        self.requests += len(np.unique(thread // 32))
        self.cost += int(depth.sum())
        self.ideal += int(np.count_nonzero(depth))
