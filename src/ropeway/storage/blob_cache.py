"""Blobs that can be computed again, such as KV pages. Nothing here raises: a failure is a miss.

Each blob has a rank, which is when it was last used plus how long it is to be kept, and the lowest
rank is evicted first. It is stored as the file's modification time, so it survives a restart.
"""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from heapq import heapify, heappop, heappush
from pathlib import Path
from typing import NamedTuple, TypeVar

from ropeway.storage import files

logger = logging.getLogger(__name__)

_PAUSE_AFTER_FAILURE_S = 30.0
_RANK_STEP_S = 1e-6
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_PROCESS_IS_SHORT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # These say nothing of the file.

_Result = TypeVar("_Result")


class _Entry(NamedTuple):
    rank_s: float
    disk_bytes: int


class BlobCache:
    """A thread-safe LRU cache of files. A key is 32 bytes, and decides its blob's contents.

    `in`, `len` and the counters touch no file, and wait for none.
    """

    def __init__(
        self, folder: Path, drafts: files.Drafts, max_bytes: int, group: Path | None = None
    ) -> None:
        """The caches of the state directories within `group` give way to our records too."""
        files.make_private_folder(folder)
        self._folder = folder
        self._drafts = drafts
        self._group = group
        self._lock = threading.Condition(threading.Lock())
        self._writing_count = 0
        self._entries = {
            key: _Entry(status.st_mtime, files.bytes_on_disk(status.st_size))
            for key, status in files.list_entries(folder)
        }
        self._by_rank: list[tuple[float, bytes]] = []  # A heap that also holds outdated ranks.
        self._rebuild_heap()
        self._paused_until_s = 0.0
        self._closed = False
        self.max_bytes = max_bytes
        self.used_bytes = sum(entry.disk_bytes for entry in self._entries.values())
        self.reserved_bytes = 0
        """The part of `max_bytes` that records have taken."""

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def keys(self) -> list[bytes]:
        with self._lock:
            return list(self._entries)

    @property
    def is_saving(self) -> bool:
        """Whether `put` will try. Not for a while after a write has failed, as on a full disk."""
        return not self._closed and time.monotonic() >= self._paused_until_s

    def put(self, key: bytes, *parts: files.Bytes, keep_s: float = 0.0) -> bool:
        """Save the parts, joined. They must not change until this returns whether it did."""
        if key in self._entries:
            self.touch([key], keep_s=keep_s)
            return True
        entry = _Entry(time.time() + keep_s, files.bytes_on_disk(files.file_bytes_for(parts)))
        with self._lock:
            if not self.is_saving or not self._make_room(entry.disk_bytes, entry.rank_s):
                return False
            self.used_bytes += entry.disk_bytes
            self._writing_count += 1
        try:
            with self._drafts.written(key, parts) as draft:
                os.utime(draft, (entry.rank_s, entry.rank_s))
                with self._lock:
                    draft.replace(self._path(key))
                    if twin := self._entries.get(key):  # Another thread was saving it too.
                        self.used_bytes -= twin.disk_bytes
                    self._rank(key, entry)
                    self._make_room(0)  # A record may have taken its room meanwhile.
        except OSError as error:
            with self._lock:
                self.used_bytes -= entry.disk_bytes
            self._paused_until_s = time.monotonic() + _PAUSE_AFTER_FAILURE_S
            logger.warning(
                "Could not save to %s, and will not try for %.0f s: %s",
                self._folder,
                _PAUSE_AFTER_FAILURE_S,
                error,
            )
            return False
        finally:
            with self._lock:
                self._writing_count -= 1
                self._lock.notify_all()
        return True

    def read_into(self, key: bytes, *parts: bytearray | memoryview) -> bool:
        """Fill the parts with a blob of their total size. False leaves them in any state."""
        if key not in self._entries:
            return False
        try:
            files.read_checked_into(self._path(key), key, parts)
        except OSError as error:
            if error.errno in _PROCESS_IS_SHORT:
                return False
            if key in self._entries:  # Otherwise it has just been evicted.
                logger.warning("Dropping a cache entry: %s", error)
                self.discard([key])
            return False
        return True

    def touch(self, keys: Sequence[bytes], *, keep_s: float = 0.0) -> None:
        """Count a chain of blobs as used now. Its tail, being no use alone, is evicted first."""
        rank_s = time.time() + keep_s
        for key in reversed(keys):
            rank_s += _RANK_STEP_S
            with self._lock:
                entry = self._entries.get(key)
                if entry and entry.rank_s < rank_s and not self._closed:
                    self._rank(key, entry._replace(rank_s=rank_s))
                    with suppress(OSError):  # The next read will report it.
                        os.utime(self._path(key), (rank_s, rank_s))

    def discard(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            for key in keys:
                if key in self._entries and not self._closed:
                    self._remove(key)

    def reserve(self, disk_bytes: int) -> bool:
        """Give up room to records, or with a negative size take it back. False if too much."""
        with self._lock:
            if disk_bytes > 0 and self.reserved_bytes + disk_bytes > self.max_bytes:
                return False
            self.reserved_bytes += disk_bytes
            self._make_room(0)
            return True

    def giving_way(self, write: Callable[[], _Result], disk_bytes: int = 1) -> _Result:
        """Call `write`, and again with fewer blobs for as long as the disk itself is full."""
        while True:
            try:
                return write()
            except OSError as error:
                if error.errno not in _NO_ROOM or not self._free(disk_bytes):
                    raise
            disk_bytes *= 2

    def trim(self, reserved_bytes: int) -> None:
        """Fit beside the records that were there at the start, however many they are."""
        with self._lock:
            self.reserved_bytes = reserved_bytes
            self._make_room(min(0, self.max_bytes - reserved_bytes))

    def close(self) -> None:
        self._closed = True

    def _path(self, key: bytes) -> Path:
        return self._folder / key.hex()

    def _free(self, disk_bytes: int) -> bool:
        """Evict about so much. False if nothing is left to evict."""
        with self._lock:
            self._paused_until_s = time.monotonic() + _PAUSE_AFTER_FAILURE_S  # Or it would refill.
            was_writing = self._writing_count > 0
            self._lock.wait_for(lambda: not self._writing_count)
            if self._entries and not self._closed:
                self._shrink_to(max(0, self.used_bytes - disk_bytes))
                return True
        return was_writing or self._free_in_group(disk_bytes)

    def _free_in_group(self, disk_bytes: int) -> bool:
        """Evict from the group's other caches. To their processes it is a miss like any other."""
        folders = self._group.glob(f"*/{self._folder.name}/") if self._group else ()
        blobs = sorted(
            (status.st_mtime, status.st_size, folder / key.hex())
            for folder in folders
            for key, status in files.list_entries(folder)
        )
        for _, file_bytes, path in blobs:
            path.unlink(missing_ok=True)
            disk_bytes -= files.bytes_on_disk(file_bytes)
            if disk_bytes <= 0:
                break
        return bool(blobs)

    def _make_room(self, wanted_bytes: int, below_rank_s: float = float("inf")) -> bool:
        return self._shrink_to(self.max_bytes - self.reserved_bytes - wanted_bytes, below_rank_s)

    def _shrink_to(self, most_bytes: int, below_rank_s: float = float("inf")) -> bool:
        while self.used_bytes > most_bytes:
            if most_bytes < 0 or not self._by_rank:
                return False
            rank_s, key = self._by_rank[0]
            entry = self._entries.get(key)
            if entry and entry.rank_s == rank_s:
                if rank_s > below_rank_s:
                    return False
                self._remove(key)
            heappop(self._by_rank)
        return True

    def _rank(self, key: bytes, entry: _Entry) -> None:
        self._entries[key] = entry
        heappush(self._by_rank, (entry.rank_s, key))
        if len(self._by_rank) > 4 * len(self._entries):
            self._rebuild_heap()

    def _rebuild_heap(self) -> None:
        self._by_rank = [(entry.rank_s, key) for key, entry in self._entries.items()]
        heapify(self._by_rank)

    def _remove(self, key: bytes) -> None:
        self.used_bytes -= self._entries.pop(key).disk_bytes
        with suppress(OSError):
            self._path(key).unlink()
