"""The C library's allocator, which holds a CPU's tensors."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """For the rest of the process, as a GPU's allocator does. Fetching it anew can take a third of a model's time."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that glibc allows
