"""Helper threads that join in a kernel's work if they get to it in time.

OpenMP, which torch uses, waits for every thread at the end of each operation. That takes milliseconds when another
program holds a core, and for ever in a forked process. Here the caller waits only for helpers that have begun.
"""

import os
import queue
import threading
from collections.abc import Callable

Offer = tuple[threading.Lock, Callable[[], None]]
_offers: queue.SimpleQueue[Offer] = queue.SimpleQueue()
_helpers: list[threading.Thread] = []


def _take(turn: threading.Lock, work: Callable[[], None]) -> None:
    if turn.acquire(blocking=False):
        try:
            work()
        finally:
            turn.release()


def _help() -> None:
    while True:
        _take(*_offers.get())


def run_together(work: Callable[[], None], threads: int) -> None:
    """Call `work` here and on up to `threads - 1` helpers. Each call must go on until no task is left to take."""
    while len(_helpers) < threads - 1:
        _helpers.append(helper := threading.Thread(target=_help, name="ifformats-kernel", daemon=True))
        helper.start()
    turns = [threading.Lock() for _ in range(threads - 1)]
    for turn in turns:
        _offers.put((turn, work))
    work()
    for turn in turns:
        turn.acquire()  # waits for a helper that has begun, and shuts out one that has not


def _forget_helpers() -> None:
    global _offers
    _offers = queue.SimpleQueue()
    _helpers.clear()


os.register_at_fork(after_in_child=_forget_helpers)
