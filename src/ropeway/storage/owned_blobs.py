"""Cached blobs that can be deleted along with the record that they were computed for.

A blob's owner is part of its file's name. So no kill can part the two, and finding an owner's blobs
reads no file and needs no model. A blob belongs to whoever saved it first.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from hashlib import sha256

from ropeway.storage import files
from ropeway.storage.blob_cache import BlobCache

# A file's name is the start of the blob's key, the mark, and a digest of the owner.
_KEY_BYTES = 20
_MARK = b"by"
_OWNER_BYTES = 10
_NOBODY = _MARK + bytes(_OWNER_BYTES)
_MAX_FORMER_OWNERS = 16_384  # Far more than can be deleted while one save waits for its turn.


class OwnedBlobs:
    """A `BlobCache`, with an owner for each blob that has one. Safe to call from any thread."""

    def __init__(self, cache: BlobCache) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._name_of_key = self._index()
        """Also holds names that have been evicted since."""
        self._former_owners = OrderedDict[bytes, None]()

    def __contains__(self, key: bytes) -> bool:
        return self._name(key) in self._cache

    @property
    def is_saving(self) -> bool:
        return self._cache.is_saving

    def put(
        self, key: bytes, blob: files.Bytes, *, keep_s: float = 0.0, owner: str | None = None
    ) -> None:
        ending = _NOBODY if owner is None else _ending(owner)
        name = key[:_KEY_BYTES] + ending
        if ending in self._former_owners or not self._cache.put(name, blob, keep_s=keep_s):
            return
        with self._lock:
            self._name_of_key[key[:_KEY_BYTES]] = name
            if len(self._name_of_key) > 2 * len(self._cache):
                self._name_of_key = self._index()
        if ending in self._former_owners:  # It was deleted during the write.
            self._cache.discard([name])

    def read_into(self, key: bytes, *parts: bytearray | memoryview) -> bool:
        return self._cache.read_into(self._name(key), *parts)

    def touch(self, keys: Sequence[bytes], *, keep_s: float = 0.0) -> None:
        self._cache.touch([self._name(key) for key in keys], keep_s=keep_s)

    def discard_owned_by(self, owner: str) -> None:
        """Discard an owner's blobs, even those that are still on the way to the disk."""
        unwanted = _ending(owner)
        with self._lock:
            self._former_owners[unwanted] = None
            if len(self._former_owners) > _MAX_FORMER_OWNERS:
                self._former_owners.popitem(last=False)
        self._discard(lambda ending: ending == unwanted)

    def discard_orphans(self, owners: Collection[str]) -> None:
        """Discard the blobs that have an owner other than these."""
        kept = {_NOBODY, *map(_ending, owners)}
        self._discard(lambda ending: ending.startswith(_MARK) and ending not in kept)

    def discard_unmarked(self) -> None:
        """Discard the first release's blobs, which may be anybody's, and are never used again."""
        self._discard(lambda ending: not ending.startswith(_MARK))

    def _discard(self, is_unwanted: Callable[[bytes], bool]) -> None:
        names = self._cache.keys()
        self._cache.discard([name for name in names if is_unwanted(name[_KEY_BYTES:])])

    def _name(self, key: bytes) -> bytes:
        return self._name_of_key.get(key[:_KEY_BYTES], b"")

    def _index(self) -> dict[bytes, bytes]:
        names = self._cache.keys()
        return {name[:_KEY_BYTES]: name for name in names if name.startswith(_MARK, _KEY_BYTES)}


def _ending(owner: str) -> bytes:
    return _MARK + sha256(owner.encode()).digest()[:_OWNER_BYTES]
