"""A GPU that logs what it is asked to do, and does nothing. See README.md."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Inductor must not save the null device's meaningless autotuning for a real one to use, so its caches are here too.
FOLDER = Path(__file__).parents[3] / "build" / "null_device"


def _library() -> ctypes.CDLL:
    return ctypes.CDLL(os.environ["NULL_DEVICE"])


def note(*fields: object) -> None:
    """Add a line of one's own to the log."""
    _library().null_note("\t".join(map(str, fields)).encode())


@contextmanager
def logged(name: str) -> Iterator[list[list[str]]]:
    """Afterwards the list holds the fields of each launch, copy, wait and collective that was asked for meanwhile."""
    path, lines = FOLDER / "logs" / f"{name}.log", []
    path.parent.mkdir(exist_ok=True)
    _library().null_log(bytes(path))
    yield lines
    _library().null_log(None)
    lines += [line.split("\t") for line in path.read_text().splitlines()]
