"""Users' data, such as stored responses. A record leaves when it is deleted or has grown old.

Each is a file of its own. So damage loses one record and no more, and a record can still be
deleted when the disk is full, which a database cannot promise.
"""

import logging
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ropeway.storage import files
from ropeway.storage.blob_cache import BlobCache
from ropeway.storage.errors import StorageError

logger = logging.getLogger(__name__)

Key: TypeAlias = str | bytes
"""Any text, or the name that `name_of` gives it."""


class _Entry(NamedTuple):
    saved_s: float
    disk_bytes: int


def name_of(key: Key) -> bytes:
    """What a record's file is called, in hex."""
    return key if isinstance(key, bytes) else sha256(key.encode(errors="surrogatepass")).digest()


class Records:
    """One folder of records, by any text as key. Safe to call from any thread.

    `in` and `len` touch no file, and wait for none.
    """

    def __init__(
        self, folder: Path, drafts: files.Drafts, cache: BlobCache, max_age_s: float
    ) -> None:
        self._folder = folder
        self._drafts = drafts
        self._cache = cache
        self._max_age_s = max_age_s
        self._lock = threading.Lock()
        self._closed = False
        found = sorted(files.list_entries(folder), key=lambda entry: entry[1].st_mtime)
        self._entries = OrderedDict(  # The oldest comes first.
            (name, _Entry(status.st_mtime, files.bytes_on_disk(status.st_size)))
            for name, status in found
        )
        self._drop_old()

    def __contains__(self, key: Key) -> bool:
        entry = self._entries.get(name_of(key))
        return entry is not None and time.time() - entry.saved_s < self._max_age_s

    def __len__(self) -> int:
        return len(self._entries)

    def names(self) -> list[bytes]:
        """The records' names, oldest first, with those that are expired but not yet dropped."""
        with self._lock:
            return list(self._entries)

    def get(self, key: Key) -> bytes | None:
        """A record's value. None if there is none, or it is damaged, which is logged.

        Any other failure may pass, so it raises `StorageError`, and the record stays.
        """
        if key not in self:
            return None
        name = name_of(key)
        try:
            return files.read_checked(self._folder / name.hex(), name)
        except (files.DamagedFileError, FileNotFoundError) as error:
            if key in self:  # Otherwise it has just been deleted.
                logger.error("Could not read a record: %s", error)
            return None
        except OSError as error:
            raise StorageError(
                f"could not read a record, so try again: {error.strerror}"
            ) from error

    def put(self, key: Key, value: files.Bytes, *, sync: bool = True) -> None:
        """Save or replace a record, or raise `StorageError` and leave it as it was.

        Cache is evicted to make room for it, within the size limit and on the disk itself.
        It outlasts a kill. With `sync`, which waits for the disk, it outlasts a power cut too.
        """
        try:
            if sync:
                with files.syncing(self._folder) as sync_folder:
                    self._put(name_of(key), value, sync)
                    sync_folder()
            else:
                self._put(name_of(key), value, sync)
        except OSError as error:
            raise StorageError(f"could not save a record: {error.strerror}") from error

    def delete(self, *keys: Key) -> bool:
        """Delete records so that a power cut cannot undo it, or raise. True if any was there."""
        with self._lock:
            self._check_open()
            present = [name for name in map(name_of, keys) if name in self._entries]
            if not present:
                return False
            try:
                with files.syncing(self._folder) as sync_folder:
                    for name in present:
                        (self._folder / name.hex()).unlink(missing_ok=True)
                        self._forget(name)
                    sync_folder()
            except OSError as error:
                raise StorageError(f"could not delete a record: {error.strerror}") from error
            return True

    def drop_expired(self) -> None:
        with self._lock:
            if not self._closed:
                self._drop_old()

    def take_over(self, other: "Records") -> None:
        """Move another folder's records here, with their ages. Of two with one key, ours stays."""
        with self._lock, other._lock:
            try:
                for name in list(other._entries):
                    source = other._folder / name.hex()
                    if name in self._entries:
                        source.unlink()
                        other._forget(name)
                    else:
                        self._cache.giving_way(partial(source.replace, self._folder / name.hex()))
                        self._entries[name] = other._entries.pop(name)
            except OSError as error:
                raise StorageError(f"could not move a record: {error.strerror}") from error
            finally:
                self._entries = OrderedDict(sorted(self._entries.items(), key=lambda e: e[1]))

    def close(self) -> None:
        with self._lock:
            self._closed = True

    def _put(self, name: bytes, value: files.Bytes, sync: bool) -> None:
        def write() -> None:
            with self._drafts.written(name, [value], sync=sync) as draft:
                draft.replace(self._folder / name.hex())

        disk_bytes = files.bytes_on_disk(files.file_bytes_for([value]))
        with self._lock:
            self._check_open()
            self._drop_old()
            replaced = self._entries.get(name)
            added_bytes = disk_bytes - (replaced.disk_bytes if replaced else 0)
            if not self._cache.reserve(max(0, added_bytes)):
                raise StorageError(
                    f"the state directory is full: its records take {self._cache.reserved_bytes} "
                    f"of the {self._cache.max_bytes} bytes allowed"
                )
            try:
                self._cache.giving_way(write, disk_bytes)
            except OSError:
                self._cache.reserve(-max(0, added_bytes))
                raise
            self._cache.reserve(min(0, added_bytes))
            self._entries[name] = _Entry(time.time(), disk_bytes)
            self._entries.move_to_end(name)

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError("the state directory is closed")

    def _forget(self, name: bytes) -> None:
        if entry := self._entries.pop(name, None):
            self._cache.reserve(-entry.disk_bytes)

    def _drop_old(self) -> None:
        oldest_kept_s = time.time() - self._max_age_s
        while self._entries:
            name, entry = next(iter(self._entries.items()))
            if entry.saved_s > oldest_kept_s:
                return
            self._forget(name)
            with suppress(OSError):
                (self._folder / name.hex()).unlink()
