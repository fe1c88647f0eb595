"""The KV cache's disk tier: pages and snapshots, moved in threads that no tick waits for."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from threading import BoundedSemaphore
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.step_executor import StepExecutor
from ropeway.engine.cache.prefixes import HASH_BYTES, SNAPSHOT_TAG
from ropeway.engine.cache.transfers import Load, Save

if TYPE_CHECKING:
    from ropeway.storage.owned_blobs import OwnedBlobs

logger = logging.getLogger(__name__)

_MAX_WAITING_SAVES = 256  # more are dropped: the disk is too slow to hold everything


class DiskTier:
    """Runs saves and loads, and calls `on_loaded` in the reading thread after each load.

    `fingerprint` stands for all that decides a page's bits besides its text and salt.
    """

    def __init__(
        self,
        blobs: "OwnedBlobs",
        fingerprint: bytes,
        executor: StepExecutor[Any],
        on_loaded: Callable[[], None],
        start_thread: Callable[[], Executor] = lambda: ThreadPoolExecutor(1, "ropeway-disk"),
    ) -> None:
        self._on_loaded = on_loaded
        self._blobs = blobs
        self._fingerprint = fingerprint
        self._executor = executor
        self._reader, self._writer = start_thread(), start_thread()
        self._save_places = BoundedSemaphore(_MAX_WAITING_SAVES)

    def has(self, key: bytes) -> bool:
        """Touches no file."""
        return self._blob_key(key) in self._blobs

    def start_save(self, save: Save) -> None:
        if self._save_places.acquire(blocking=False):
            self._writer.submit(self._save, save).add_done_callback(_log_failure)

    def start_load(self, load: Load) -> None:
        self._reader.submit(self._load, load).add_done_callback(_log_failure)

    def close(self) -> None:
        """Wait for what has been started."""
        self._reader.shutdown()
        self._writer.shutdown()

    def _save(self, save: Save) -> None:
        """From the tail, which memory evicts first and the disk should too."""
        self._save_places.release()
        for source in reversed(save.sources):
            blob_key = self._blob_key(source.key)
            if blob_key in self._blobs:
                self._blobs.touch([blob_key], keep_s=save.keep_s)
            elif self._blobs.is_saving:
                contents = self._copy(source.key, source.row)
                if source.is_intact:
                    self._blobs.put(blob_key, contents.data, keep_s=save.keep_s, owner=save.owner)

    def _load(self, load: Load) -> None:
        loaded_count = 0
        try:
            for key, row in load.targets:
                if load.abandoned or not self._read(key, row):
                    break
                loaded_count += 1
        finally:
            load.loaded_count = loaded_count
            self._on_loaded()

    def _copy(self, key: bytes, row: int) -> NDArray[np.uint8]:
        if key[HASH_BYTES:] != SNAPSHOT_TAG:
            return self._executor.read_page(row)
        state: NDArray[np.uint8] = self._executor.slot_memory[row].copy()
        return state

    def _read(self, key: bytes, row: int) -> bool:
        read_into = partial(self._blobs.read_into, self._blob_key(key))
        if key[HASH_BYTES:] != SNAPSHOT_TAG:
            return self._executor.fill_page(row, read_into)
        slot = self._executor.slot_memory[row]
        state = np.empty_like(slot)  # if this fails, the request goes on from the state that it has
        if is_whole := read_into(state.data):
            slot[:] = state
        return is_whole

    def _blob_key(self, key: bytes) -> bytes:
        return sha256(self._fingerprint + key).digest()


def _log_failure(task: Future[None]) -> None:
    if error := task.exception():
        logger.error("Moving pages to or from disk failed", exc_info=error)
