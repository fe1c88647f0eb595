"""Records that last as long as the process, for a server that has no state directory."""

import sqlite3
import threading
import time
import weakref
from math import inf
from typing import Any

from ropeway.storage.errors import StorageError

_MEMORY_BYTES = 32 << 20
_PAGE_BYTES = 4096


class TemporaryRecords:
    """The part of `Records` that goes by names. Safe to call from any thread.

    They are in SQLite's temporary database, which spills from memory to a file that only this
    process can open: it has mode 600, and is unlinked as soon as it is made.
    """

    def __init__(self, max_bytes: int, max_age_s: float = inf) -> None:
        self._max_bytes = max_bytes
        self._max_age_s = max_age_s
        self._lock = threading.Lock()
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._database.close).atexit = False  # A thread may be using it.
        self._database.executescript(
            f"""
            PRAGMA page_size = {_PAGE_BYTES};
            PRAGMA max_page_count = {max_bytes // _PAGE_BYTES};
            PRAGMA cache_size = {_MEMORY_BYTES // _PAGE_BYTES};
            PRAGMA journal_mode = MEMORY;
            PRAGMA secure_delete = ON;
            CREATE TABLE records (name BLOB PRIMARY KEY, saved_s REAL, value BLOB);
            CREATE INDEX by_age ON records (saved_s);
            """
        )

    def __contains__(self, name: bytes) -> bool:
        query = "SELECT 1 FROM records WHERE name = ? AND saved_s > ?"
        return bool(self._run(query, name, self._oldest_kept_s()))

    def names(self) -> list[bytes]:
        return self._run("SELECT name FROM records")

    def get(self, name: bytes) -> bytes | None:
        query = "SELECT value FROM records WHERE name = ? AND saved_s > ?"
        return next(iter(self._run(query, name, self._oldest_kept_s())), None)

    def put(self, name: bytes, value: bytes) -> None:
        self._run("REPLACE INTO records VALUES (?, ?, ?)", name, time.time(), value)

    def delete(self, *names: bytes) -> None:
        for name in names:
            self._run("DELETE FROM records WHERE name = ?", name)

    def drop_expired(self) -> None:
        self._run("DELETE FROM records WHERE saved_s <= ?", self._oldest_kept_s())

    def _oldest_kept_s(self) -> float:
        return time.time() - self._max_age_s

    def _run(self, statement: str, *values: object) -> list[Any]:
        """Run a statement, and return its first column."""
        try:
            with self._lock:
                return [row[0] for row in self._database.execute(statement, values)]
        except sqlite3.OperationalError as error:
            raise StorageError(
                f"the temporary file, which may take {self._max_bytes} bytes, failed: {error}"
            ) from error
