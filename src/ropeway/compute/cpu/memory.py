"""Large blocks of memory for the kernels."""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE_BYTES = 2 << 20
# MAP_NORESERVE, which Python names only from 3.13. Without it Linux refuses to map weights that are
# larger than the machine, before the loader can say what would help.
_UNRESERVED = 0x4000 if sys.platform == "linux" else 0


def allocate(byte_count: int) -> NDArray[np.uint8]:
    """Zeros that cost nothing until touched, on huge pages where the system has them."""
    mapping = mmap.mmap(-1, byte_count + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | _UNRESERVED)
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(mapping, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE_BYTES
    return block[start : start + byte_count]
