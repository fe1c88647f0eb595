"""Large blocks of memory for the kernels."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE_BYTES = 2 << 20


def allocate(byte_count: int) -> NDArray[np.uint8]:
    """Zeros that cost nothing until touched, on huge pages where the system has them."""
    mapping = mmap.mmap(-1, byte_count + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(mapping, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE_BYTES
    return block[start : start + byte_count]
