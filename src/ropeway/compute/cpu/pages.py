"""Puts other pages under memory that the kernels already point at, even while they read it."""

import ctypes
import errno
import mmap
import os
import sys
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

_MADV_HUGEPAGE, _MADV_POPULATE_READ = 14, 22
_MREMAP_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_MAP_NORESERVE = 0x4000
_HUGE_PAGE_BYTES = 2 << 20
_FAILED = ctypes.c_void_p(-1).value


def can_move_pages() -> bool:
    """Only Linux can. With several NUMA nodes, it would undo the placing of the weights."""
    return sys.platform == "linux" and not os.path.exists("/sys/devices/system/node/node1")


@cache
def _libc() -> ctypes.CDLL:
    """Python's `mmap` cannot move pages, and would later unmap the place where they had been."""
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, flags = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = libc.mremap.restype = address
    libc.mmap.argtypes = address, size, flags, flags, flags, ctypes.c_long
    libc.mremap.argtypes = address, size, size, flags, address
    libc.madvise.argtypes = address, size, flags
    libc.munmap.argtypes = address, size
    return libc


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Pages:
    """A private mapping of part of a file, or of zeros. Leaving its block drops it, unless moved.

    Its methods raise `OSError`.
    """

    def __init__(self, byte_count: int, descriptor: int | None = None, offset: int = 0) -> None:
        libc, flags = _libc(), mmap.MAP_PRIVATE | _MAP_NORESERVE
        slack_bytes = 0  # Room to start on a huge page.
        if descriptor is None:
            descriptor, flags, slack_bytes = -1, flags | mmap.MAP_ANONYMOUS, _HUGE_PAGE_BYTES
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self._byte_count = byte_count + slack_bytes
        self._address: int = libc.mmap(None, self._byte_count, access, flags, descriptor, offset)
        if self._address == _FAILED:
            raise _last_error()
        if slack_bytes and (lead_bytes := -self._address % _HUGE_PAGE_BYTES):
            libc.munmap(self._address, lead_bytes)
            self._let_go_of(lead_bytes)
        libc.madvise(self._address, self._byte_count, _MADV_HUGEPAGE)
        self.data = memoryview((ctypes.c_uint8 * byte_count).from_address(self._address))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.data.release()
        if self._byte_count:
            _libc().munmap(self._address, self._byte_count)

    def populate(self) -> None:
        """Reads the file's pages in, so that a failing disk is an error here and not a signal."""
        has_failed = _libc().madvise(self._address, self._byte_count, _MADV_POPULATE_READ)
        if has_failed and ctypes.get_errno() != errno.EINVAL:  # Linux before 5.14
            raise _last_error()

    def move_under(self, memory: NDArray[np.uint8]) -> None:
        """Replaces its pages at one stroke. It starts on a page, and owns the rest of its last."""
        size = len(memory) + -len(memory) % mmap.PAGESIZE
        place = memory.ctypes.data
        if _libc().mremap(self._address, size, size, _MREMAP_TO_ADDRESS, place) == _FAILED:
            raise _last_error()
        self._let_go_of(size)

    def _let_go_of(self, lead_bytes: int) -> None:
        self._address += lead_bytes
        self._byte_count = max(0, self._byte_count - lead_bytes)
