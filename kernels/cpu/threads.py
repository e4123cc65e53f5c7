"""Two ways to run a kernel on several threads. Each thread takes tasks until none is left.

Torch's OpenMP threads spin for milliseconds after each of its operations. Between two GEMMs they therefore start at
once, and leave no core to other threads. But OpenMP waits for every one of them, which takes milliseconds when another
program holds a core, and for ever in a forked process. So work that stands alone has helper threads of its own.
"""

import ctypes
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

Kernel = Callable[[Any], None]
# Runs a kernel on a pointer to its arguments, given how many values it will round.
Runner = Callable[[Kernel, Any, int], None]

# With less work, starting a thread takes longer than it saves.
_OPENMP_WORK, _HELPER_WORK = 2**15, 2**20
# A caller that is off its core for this long, pre-empted or waiting for a helper that was, has stalled. Once may be
# chance. Each further stall within a short while means that another program holds a core, and leaves one helper out.
_STALL_SECONDS, _RECENT_SECONDS = 1e-3, 0.15

# The entry point of whichever OpenMP library torch is linked to, if any.
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_offers: queue.SimpleQueue[tuple[Any, Kernel, Any]] = queue.SimpleQueue()
_helpers: list[threading.Thread] = []
_stalls: list[float] = []  # when each recent one happened


def _take(turn: threading.Lock, kernel: Kernel, arguments: Any) -> None:
    if turn.acquire(blocking=False):
        try:
            kernel(arguments)
        finally:
            turn.release()


def _help() -> None:
    while True:
        _take(*_offers.get())


def _seconds_off_core() -> float:
    return time.monotonic() - time.thread_time()


def on_own_threads(kernel: Kernel, arguments: Any, work: int) -> None:
    """The caller works too, and waits only for those helpers that began before the tasks ran out."""
    helpers = min(torch.get_num_threads() - 1, work // _HELPER_WORK)
    if helpers:
        _stalls[:] = [when for when in _stalls if when > time.monotonic() - _RECENT_SECONDS]
        helpers -= len(_stalls[1:])
    if helpers <= 0:
        kernel(arguments)
        return
    while len(_helpers) < helpers:
        _helpers.append(helper := threading.Thread(target=_help, name="ifformats-kernel", daemon=True))
        helper.start()
    turns, idle = [threading.Lock() for _ in range(helpers)], _seconds_off_core()
    for turn in turns:
        _offers.put((turn, kernel, arguments))
    kernel(arguments)
    for turn in turns:
        turn.acquire()  # waits for a helper that has begun, and shuts out one that has not
    if _seconds_off_core() - idle > _STALL_SECONDS:
        _stalls.append(time.monotonic())


def on_torch_threads(kernel: Kernel, arguments: Any, work: int) -> None:
    if _openmp_parallel is None or work <= _OPENMP_WORK:
        on_own_threads(kernel, arguments, work)
    else:  # all of them, since OpenMP would end the threads that a smaller team leaves out
        _openmp_parallel(kernel, arguments, torch.get_num_threads(), 0)


def _forget_threads() -> None:
    """A forked process has none of its parent's."""
    global _offers, _openmp_parallel
    _offers, _openmp_parallel = queue.SimpleQueue(), None
    _helpers.clear()


os.register_at_fork(after_in_child=_forget_threads)
