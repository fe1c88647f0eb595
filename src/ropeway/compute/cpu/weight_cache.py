"""Keeps packed weights on disk, so that only the first start makes them.

A file is the packed memory, with holes where that is blank, then a JSON list of the other extents
with a digest of each, then a digest of the key and that list. The key covers everything that
decides the bits, so a stale file fails the same check as a damaged one.

Most of the time that reading takes goes to getting fresh pages from the system. So a large file is
mapped and checked, the model starts on it, and a thread then moves it to huge pages of its own.
"""

import json
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ropeway.compute.cpu.pages import Pages, can_move_pages
from ropeway.core.cancellation import raise_if_cancelled

_log = logging.getLogger(__name__)

LEAST_SLOW_BYTES = 32 << 20
"""Fewer are read, or even packed, in no time."""

_UNFINISHED_SUFFIX = ".ropeway-part"  # The folder may be one that other programs use too.
_ABANDONED_S = 600  # An unfinished file that has not grown since has lost its writer.
_BLOCK_BYTES = 2 << 20  # A huge page.
_EXTENT_BYTES = 8 * _BLOCK_BYTES
_DIGEST_BYTES = 16
_MOST_ENTRY_BYTES = 80
_FIRST_ANSWER_S = 0.5  # Work in the background leaves the cores alone for this long.
_MOST_BYTES_TO_FINISH = 1 << 30  # About a second's writing.


def cache_folder() -> Path:
    if chosen := os.environ.get("ROPEWAY_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ropeway"


def remove_abandoned_files(folder: Path) -> None:
    """Those that a process was writing when it was killed."""
    for file in folder.glob(f"*{_UNFINISHED_SUFFIX}"):
        with suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime > _ABANDONED_S:
                file.unlink()


class _Extent(NamedTuple):
    start: int
    end: int
    digest: str


class _DamagedError(OSError):
    """The file does not hold what its key and digests say."""


class CachedWeights:
    """One model's file, and the thread that writes it or moves the weights out of it.

    `make_room` is asked before so many bytes are written in the background, and may refuse.
    """

    def __init__(
        self, path: Path, key: str, make_room: Callable[[int], bool] = lambda byte_count: True
    ) -> None:
        self.path = path
        self._key = key
        self._make_room = make_room
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def restore(self, memory: NDArray[np.uint8], thread_count: int) -> bool:
        """Fill `memory`, from `allocate`. False, leaving it blank, if there is no good file."""
        try:
            with ExitStack() as opened, ThreadPoolExecutor(thread_count) as threads:
                descriptor = opened.enter_context(self.path.open("rb")).fileno()
                extents = self._read_extents(descriptor, len(memory))
                try:
                    is_slow = len(memory) >= LEAST_SLOW_BYTES and can_move_pages()
                    if is_slow and _map(descriptor, extents, memory, threads):
                        self._start(partial(self._settle, descriptor, extents, memory), opened)
                    else:
                        reads = [(e, memory[e.start : e.end].data) for e in extents]
                        _run_all(threads, [partial(_read, descriptor, *read) for read in reads])
                except OSError:
                    memory.fill(0)
                    raise
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        except _DamagedError:
            _log.info("%s is out of date or damaged, and will be made again", self.path)
        except OSError as error:
            _log.warning("Could not read the packed weights: %s", error)
        return False

    def save(self, memory: NDArray[np.uint8]) -> None:
        """Write `memory` to the file. A failure only costs the next start some time."""
        try:
            self._write(memory)
        except OSError as error:
            _log.warning("Could not keep the packed weights for the next start: %s", error)

    def save_later(self, memory: NDArray[np.uint8]) -> None:
        def save() -> None:
            if self._make_room(len(memory)):
                self.save(memory)

        self._start(save, ExitStack())

    def close(self) -> None:
        """Returns once the thread has let go of the memory. Only a short write is finished."""
        self._closing.set()
        if self._thread:
            self._thread.join()

    def _start(self, work: Callable[[], None], opened: ExitStack) -> None:
        held = opened.pop_all()

        def run() -> None:
            with held:
                self._closing.wait(_FIRST_ANSWER_S)
                work()

        self._thread = threading.Thread(target=run, name="ropeway-weights", daemon=True)
        self._thread.start()

    def _read_extents(self, descriptor: int, byte_count: int) -> list[_Extent]:
        most_bytes = (byte_count // _BLOCK_BYTES + 2) * _MOST_ENTRY_BYTES
        trailer = os.pread(descriptor, most_bytes, byte_count)
        listing = trailer[:-_DIGEST_BYTES]
        if trailer != self._sealed(listing, byte_count):
            raise _DamagedError
        return [_Extent(*fields) for fields in json.loads(listing)]

    def _sealed(self, listing: bytes, byte_count: int) -> bytes:
        return listing + xxhash.xxh3_128_digest(f"{self._key} {byte_count} ".encode() + listing)

    def _settle(self, descriptor: int, extents: list[_Extent], memory: NDArray[np.uint8]) -> None:
        """A file's pages are small, and the system may evict them. Both would slow every tick."""
        try:
            for extent in extents:
                if self._closing.is_set():
                    return
                with Pages(extent.end - extent.start) as fresh:
                    _read(descriptor, extent, fresh.data)
                    fresh.move_under(memory[extent.start : extent.end])
        except _DamagedError:
            _log.error("%s was written to while in use. Load its model again", self.path)
        except OSError as error:
            _log.warning("The weights stay mapped from %s: %s", self.path, error)

    def _write(self, memory: NDArray[np.uint8]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_files(self.path.parent)
        descriptor, unfinished = tempfile.mkstemp(_UNFINISHED_SUFFIX, dir=self.path.parent)
        try:
            with open(descriptor, "wb") as file:
                extents = []
                for start, end in _filled_ranges(memory):
                    if self._closing.is_set() and len(memory) - start > _MOST_BYTES_TO_FINISH:
                        return
                    file.seek(start)
                    file.write(memory[start:end].data)
                    extents.append(_Extent(start, end, _digest(memory[start:end].data)))
                file.seek(len(memory))
                file.write(self._sealed(json.dumps(extents).encode(), len(memory)))
            os.replace(unfinished, self.path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(unfinished)


def _filled_ranges(memory: NDArray[np.uint8]) -> Iterator[tuple[int, int]]:
    """All but the blank blocks, such as those that compression spares, which take no memory."""
    start = 0
    for place in range(0, len(memory), _BLOCK_BYTES):
        end = min(place + _BLOCK_BYTES, len(memory))
        if not (memory[place : place + 4096].any() or memory[place:end].any()):
            if start < place:
                yield start, place
            start = end
        elif end - start == _EXTENT_BYTES or end == len(memory):
            yield start, end
            start = end


def _digest(data: memoryview) -> str:
    digest = xxhash.xxh3_128()
    digest.update(data)  # Unlike the functions, this releases the GIL.
    return digest.hexdigest()


def _read(descriptor: int, extent: _Extent, destination: memoryview) -> None:
    os.preadv(descriptor, [destination], extent.start)
    if _digest(destination) != extent.digest:
        raise _DamagedError


def _map(
    descriptor: int, extents: list[_Extent], memory: NDArray[np.uint8], threads: ThreadPoolExecutor
) -> bool:
    """False if the file cannot be mapped. No page of a damaged file gets under `memory`."""

    def check(extent: _Extent, pages: Pages) -> None:
        pages.populate()
        if _digest(pages.data) != extent.digest:
            raise _DamagedError

    with ExitStack() as opened:
        try:
            mapped = {
                e: opened.enter_context(Pages(e.end - e.start, descriptor, e.start))
                for e in extents
            }
        except OSError:
            return False
        _run_all(threads, [partial(check, *pair) for pair in mapped.items()])
        for extent, pages in mapped.items():
            pages.move_under(memory[extent.start : extent.end])
    return True


def _run_all(threads: ThreadPoolExecutor, tasks: list[partial[None]]) -> None:
    """Raises, even at Ctrl-C, only once no task can touch its memory any more."""
    try:
        for done in [threads.submit(task) for task in tasks]:
            done.result()
            raise_if_cancelled()
    finally:
        threads.shutdown(cancel_futures=True)
