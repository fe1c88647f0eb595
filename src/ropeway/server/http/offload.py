"""Runs work whose size a client chooses away from the event loop, and only so much at once.

Parsing and tokenizing take many times a request's bytes. So the larger the requests, the fewer
are worked on together, and a small one never waits behind a large one.
"""

import asyncio
import importlib
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ropeway.server.http.worker_process import WorkerProcess

SMALL_BYTES = 64 << 10
LARGE_BYTES = 1 << 20
_MEDIUM_THREADS = 4
_WINDOW_BITS = {b"deflate": zlib.MAX_WBITS, b"gzip": 16 + zlib.MAX_WBITS}

_Result = TypeVar("_Result")
_imported: set[str] = set()  # Unlike `sys.modules`, it has none that is still being imported.


def compress(data: bytes, coding: bytes, level: int) -> bytes:
    """`coding` is `gzip` or `deflate`, as HTTP and gRPC both name them."""
    return zlib.compress(data, level, _WINDOW_BITS[coding])


async def import_in_thread(name: str) -> None:
    """Readies a module that the server started without, so that no import holds up the loop."""
    if name not in _imported:
        await asyncio.to_thread(importlib.import_module, name)
        _imported.add(name)


class Offload:
    """The threads, and the process, for one kind of work. Each starts when it is first needed."""

    def __init__(self, name: str) -> None:
        self._medium = ThreadPoolExecutor(_MEDIUM_THREADS, f"ropeway-{name}")
        # Always the same thread, too, since malloc keeps what each thread has freed.
        self._large = ThreadPoolExecutor(1, f"ropeway-large-{name}")
        self._process = WorkerProcess()

    async def in_thread(
        self, size_bytes: int, function: Callable[..., _Result], *arguments: Any
    ) -> _Result:
        threads = None
        if size_bytes > SMALL_BYTES:
            threads = self._large if size_bytes > LARGE_BYTES else self._medium
        return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)

    async def call(
        self, size_bytes: int, function: Callable[..., _Result], *arguments: Any
    ) -> _Result:
        """Call a function that lets go of the GIL: in a thread, unless its work is small."""
        if size_bytes <= SMALL_BYTES:
            return function(*arguments)
        return await self.in_thread(size_bytes, function, *arguments)

    async def convert(
        self, size_bytes: int, function: Callable[..., _Result], *arguments: Any
    ) -> _Result:
        """Call a pure function that holds the GIL throughout, as JSON's parser and writer do.

        A thread would stop the loop for just as long, so large work is pickled to a process.
        """
        if size_bytes <= LARGE_BYTES:
            return await self.call(size_bytes, function, *arguments)
        return await self.in_thread(size_bytes, self._process.call, function, arguments)
