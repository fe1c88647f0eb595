"""Users' data, such as stored responses. A record leaves when it is deleted or has grown old.

Each is a file of its own. So damage loses one record and no more, and a record can still be
deleted when the disk is full, which a database cannot promise.
"""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from ropeway.storage import files
from ropeway.storage.blob_cache import BlobCache
from ropeway.storage.errors import StorageError

logger = logging.getLogger(__name__)


class _Entry(NamedTuple):
    saved_s: float
    disk_bytes: int


def _hashed(key: str) -> bytes:
    return sha256(key.encode(errors="surrogatepass")).digest()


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

    def __contains__(self, key: str) -> bool:
        entry = self._entries.get(_hashed(key))
        return entry is not None and time.time() - entry.saved_s < self._max_age_s

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: str) -> bytes | None:
        """None if there is no such record, or it is damaged, which is logged."""
        if key not in self:
            return None
        name = _hashed(key)
        try:
            return files.read_checked(self._folder / name.hex(), name)
        except OSError as error:
            if key in self:  # Otherwise it has just been deleted.
                logger.error("Could not read a record: %s", error)
            return None

    def put(self, key: str, value: files.Bytes, *, sync: bool = True) -> None:
        """Save or replace a record, or raise `StorageError` and leave it as it was.

        It outlasts a kill. With `sync`, which waits for the disk, it outlasts a power cut too.
        """
        name = _hashed(key)
        disk_bytes = files.bytes_on_disk(files.file_bytes_for([value]))
        with self._lock:
            self._check_open()
            self._drop_old()
            if not self._cache.reserve(disk_bytes):
                raise StorageError(
                    f"the state directory is full: its records take {self._cache.reserved_bytes} "
                    f"of the {self._cache.max_bytes} bytes allowed"
                )
            try:
                self._drafts.write(name, [value], sync=sync).replace(self._folder / name.hex())
            except OSError as error:
                self._cache.reserve(-disk_bytes)
                raise StorageError(f"could not save a record: {error.strerror}") from error
            self._forget(name)
            self._entries[name] = _Entry(time.time(), disk_bytes)
        if sync:
            self._sync()

    def delete(self, *keys: str) -> bool:
        """Whether any was there. They stay deleted through a power cut, or this raises."""
        with self._lock:
            return self._delete(map(_hashed, keys))

    def clear_and_close(self) -> int:
        """Returns how many there were."""
        with self._lock:
            count = len(self._entries)
            self._delete(list(self._entries))
            self._closed = True
            return count

    def close(self) -> None:
        with self._lock:
            self._closed = True

    def _sync(self) -> None:
        try:
            files.sync_folder(self._folder)
        except OSError as error:
            raise StorageError(f"could not write to the disk: {error.strerror}") from error

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError("the state directory is closed")

    def _delete(self, names: Iterable[bytes]) -> bool:
        self._check_open()
        present = [name for name in names if name in self._entries]
        for name in present:
            try:
                (self._folder / name.hex()).unlink(missing_ok=True)
            except OSError as error:
                raise StorageError(f"could not delete a record: {error.strerror}") from error
            self._forget(name)
        if present:
            self._sync()
        return bool(present)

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
