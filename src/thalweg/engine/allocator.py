"""Having the C allocator give the memory of freed tensors back to the system."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # their numbers in malloc.h
_AT_FIRST, _AT_MOST = 2**17, 2**25  # bytes, the range of glibc's adaptive mmap threshold


@contextmanager
def releasing_freed_memory() -> Iterator[None]:
    """Have glibc map each large block by itself, unless the environment sets its threshold.

    Otherwise blocks of up to 32 MB come from its heap, where the gap that an aligned one leaves is
    too small for the next. Weights that are gathered and freed in turn then add up to several
    times the model. The threshold cannot be read, so it is left where glibc would have raised it.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    is_chosen = "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in tunables
    if is_chosen or platform.libc_ver()[0] != "glibc":
        yield
        return
    _set_thresholds(_AT_FIRST)
    try:
        yield
    finally:
        _set_thresholds(_AT_MOST)


def _set_thresholds(size: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, size)
    libc.mallopt(_TRIM_THRESHOLD, 2 * size)  # as glibc keeps it
