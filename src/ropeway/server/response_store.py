"""Keeps the Responses API's responses, each for the caller who made it."""

import logging
import threading
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, TypedDict

import orjson

from ropeway.server.access import Caller
from ropeway.storage.errors import StorageError

if TYPE_CHECKING:
    from ropeway.storage.directory import StateDirectory

logger = logging.getLogger(__name__)

MAX_MEMORY_BYTES = 64 << 20
MAX_AGE_ON_DISK_S = 30 * 86_400  # As at OpenAI.


class StoredResponse(TypedDict):
    """A stored format. It stands alone, so a conversation outlives its earlier responses."""

    response: dict[str, Any]
    input: list[Any]
    """The items that the response answers, those of earlier turns included."""
    cache_salt: str | None
    """As the client gave it."""


class ResponseStore:
    """In the state directory, or in memory if there is none or it is full. Calls may block."""

    def __init__(self, directory: "StateDirectory | None" = None) -> None:
        self._records = (
            directory.records("responses", max_age_s=MAX_AGE_ON_DISK_S) if directory else None
        )
        self._is_disk_full = False
        self._lock = threading.Lock()
        self._shares: dict[str | None, _Share] = {}

    def put(self, caller: Caller, stored: StoredResponse) -> None:
        response_id, data = stored["response"]["id"], orjson.dumps(stored)
        if self._save(_record_key(caller, response_id), data):
            return
        with self._lock:
            self._shares.setdefault(caller.id, _Share()).add(response_id, data)
            shares = self._shares.values()
            while sum(share.size_bytes for share in shares) > MAX_MEMORY_BYTES:
                # From whoever holds the most, so that one key can't push out the others'.
                largest = max(shares, key=lambda share: share.size_bytes)
                largest.remove(next(iter(largest.data_of_id)))

    def get(self, caller: Caller, response_id: str) -> StoredResponse | None:
        with self._lock:
            share = self._shares.get(caller.id)
            data = share.use(response_id) if share else None
        if data is None and self._records is not None:
            data = self._records.get(_record_key(caller, response_id))
        return None if data is None else orjson.loads(data)

    def delete(self, caller: Caller, response_id: str) -> bool:
        """Whether it was there."""
        with self._lock:
            if (share := self._shares.get(caller.id)) and share.remove(response_id):
                return True
        return self._records is not None and self._records.delete(_record_key(caller, response_id))

    def _save(self, key: str, data: bytes) -> bool:
        if self._records is None:
            return False
        try:
            self._records.put(key, data)
        except StorageError as error:
            if not self._is_disk_full:
                logger.warning("Responses are stored in memory only, for now: %s", error)
            self._is_disk_full = True
            return False
        self._is_disk_full = False
        return True


class _Share:
    """One caller's responses in memory, the least recently used first."""

    def __init__(self) -> None:
        self.data_of_id: OrderedDict[str, bytes] = OrderedDict()
        self.size_bytes = 0

    def add(self, response_id: str, data: bytes) -> None:
        # orjson's result keeps the whole of the buffer that it was written in, and a copy does not.
        self.data_of_id[response_id] = bytes(memoryview(data))
        self.size_bytes += len(data)

    def use(self, response_id: str) -> bytes | None:
        if response_id in self.data_of_id:
            self.data_of_id.move_to_end(response_id)
        return self.data_of_id.get(response_id)

    def remove(self, response_id: str) -> bool:
        data = self.data_of_id.pop(response_id, b"")
        self.size_bytes -= len(data)
        return bool(data)


def _record_key(caller: Caller, response_id: str) -> str:
    return f"{caller.id or ''}/{response_id}"
