"""Keeps quantized weights on disk, so that only the first start makes them.

A file is the packed memory, then a 16-byte XXH3 digest of its key followed by that memory. The key
covers everything that decides the bits, so a stale file fails the same check as a damaged one.
"""

import logging
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

_log = logging.getLogger(__name__)

_READ_BYTES = 2 << 20  # A huge page, so that no two threads wait for the same one.


def cache_folder() -> Path:
    if chosen := os.environ.get("ROPEWAY_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ropeway"


@dataclass(frozen=True)
class CachedWeights:
    path: Path
    key: str

    def restore(self, memory: NDArray[np.uint8], thread_count: int) -> bool:
        """Fill `memory` from the file. False, leaving it blank, if there is no good one."""
        digest = xxhash.xxh3_128(self.key.encode())

        def read_piece(start: int) -> memoryview:
            piece = memory[start : start + _READ_BYTES].data
            os.preadv(file.fileno(), [piece], start)
            return piece

        try:
            # Most of the time goes to getting fresh pages from the system, which threads can share.
            with self.path.open("rb") as file, ThreadPoolExecutor(thread_count) as threads:
                for piece in threads.map(read_piece, range(0, len(memory), _READ_BYTES)):
                    digest.update(piece)
                file.seek(len(memory))
                if file.read(digest.digest_size + 1) == digest.digest():
                    return True
            _log.info("%s is out of date or damaged, and will be made again", self.path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            _log.warning("Could not read the quantized weights: %s", error)
        memory.fill(0)
        return False

    def save(self, memory: NDArray[np.uint8]) -> None:
        """Write `memory` to the file. A failure only costs the next start some time."""
        digest = xxhash.xxh3_128(self.key.encode())
        digest.update(memory.data)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as folder:
                unfinished = Path(folder) / self.path.name
                with unfinished.open("wb") as file:
                    file.writelines([memory.data, digest.digest()])
                unfinished.replace(self.path)
        except OSError as error:
            _log.warning("Could not keep the quantized weights for the next start: %s", error)
