"""Opens a state directory: takes its lock, checks its format, and hands out what it holds.

Format 1, which every later release must open, and of which `tests/data` holds samples:

    format                      The line `ropeway state directory, format 1`.
    cache/KEY                   A page or snapshot. Its modification time ranks it for eviction.
    records/response-heads/KEY  JSON: a `response` but for its output, and `cache_salt`.
    records/response-turns/KEY  JSON: that response's own `input` and `output` items, and as
                                `parent` the KEY of the turn before, or null.
    records/responses/KEY       From release 0.1.0, and only read or deleted. JSON: `response`, the
                                `input` items of its whole conversation, and `cache_salt`.
    records/sequences-NAME-IDENTITY/KEY
                                A line of JSON with `[name, datatype, shape, bytes]` for each state,
                                and then their bytes. A language model's one state is `token_ids`.
    drafts/                     Files that are being written. It is emptied at start-up.

KEY is 32 bytes in hex. For a page it is 20 bytes of its digest, `by`, and 10 of a digest of the
stored response that wrote it, or zeros. For a record it is the SHA-256 of `CALLER/RESPONSE_ID`,
`integer ID` or `string ID`. NAME and IDENTITY are digests of the model's name and of what must not
change. Under an API key, ID is scrambled with a secret that follows from the key. Release 0.1.0
gave a lone key a folder of plain ids, which is still read.

Every entry ends in the 16-byte XXH3 of its key and contents. Folders have mode 700 and files 600.
"""

import fcntl
import os
import threading
from contextlib import ExitStack, suppress
from math import inf
from pathlib import Path
from typing import ClassVar, Self

from ropeway.storage import files
from ropeway.storage.blob_cache import BlobCache
from ropeway.storage.errors import DirectoryInUseError, StorageError
from ropeway.storage.owned_blobs import OwnedBlobs
from ropeway.storage.records import Records

DEFAULT_MAX_BYTES = 10 << 30
FORMAT_VERSION = 1

_FORMAT_FILE = "format"
_FORMAT_PREFIX = "ropeway state directory, format "


class StateDirectory:
    """A locked state directory, from `open`. One process shares it, until its last user closes."""

    _opened: ClassVar[dict[Path, "StateDirectory"]] = {}
    _opening: ClassVar = threading.Lock()

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        max_bytes: int | None = None,
        *,
        group: Path | None = None,
    ) -> "StateDirectory":
        """Open or share it. The first caller decides `max_bytes`, for cache and records together.

        `group` is a folder of state directories on one disk, whose caches give way to its records.
        """
        resolved = Path(path).expanduser().resolve()
        with cls._opening:
            if resolved not in cls._opened:
                try:
                    size = DEFAULT_MAX_BYTES if max_bytes is None else max_bytes
                    cls._opened[resolved] = cls(resolved, size, group)
                except OSError as error:
                    raise StorageError(f"Cannot use {path} for state: {error}") from error
            directory = cls._opened[resolved]
            directory._users += 1
            return directory

    def __init__(self, path: Path, max_bytes: int, group: Path | None) -> None:
        self.path = path
        self._users = 0
        self._records: dict[str, Records] = {}
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as unless_opened:
            self._lock = os.open(path, os.O_RDONLY)
            unless_opened.callback(os.close, self._lock)
            self._take_lock()
            self._check_format()
            self._drafts = files.Drafts(path / "drafts")
            self.cache = BlobCache(path / "cache", self._drafts, max_bytes, group)
            self.cache.giving_way(lambda: files.make_private_folder(path / "records"))
            self.cache.trim(
                sum(
                    files.bytes_on_disk(status.st_size)
                    for kind in self.record_kinds("")
                    for _, status in files.list_entries(path / "records" / kind)
                )
            )
            self.pages = OwnedBlobs(self.cache)
            unless_opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def records(self, kind: str, *, max_age_s: float = inf) -> Records:
        """The records in the folder named `kind`. One not saved for `max_age_s` is deleted."""
        with self._opening:
            if kind not in self._records:
                folder = self.path / "records" / kind
                try:
                    self.cache.giving_way(lambda: files.make_private_folder(folder))
                    self._records[kind] = Records(folder, self._drafts, self.cache, max_age_s)
                except OSError as error:
                    raise StorageError(f"Cannot use {folder} for state: {error}") from error
            return self._records[kind]

    def record_kinds(self, prefix: str) -> list[str]:
        try:  # Not by `glob`, which takes a failure to read for an empty folder.
            with os.scandir(self.path / "records") as entries:
                return [e.name for e in entries if e.name.startswith(prefix) and e.is_dir()]
        except OSError as error:
            raise StorageError(f"Cannot use {self.path} for state: {error}") from error

    def close(self) -> None:
        """Undo one `open`. The last gives back the lock."""
        with self._opening:
            self._users -= 1
            if self._users == 0:
                del self._opened[self.path]
                self.cache.close()
                for records in self._records.values():
                    records.close()
                os.close(self._lock)

    def _take_lock(self) -> None:
        """Lock the folder. The kernel unlocks it when the process dies, so no lock is stale."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DirectoryInUseError(
                f"The state directory {self.path} is in use by another Ropeway process. Stop "
                "that one, or give this one a directory of its own."
            ) from None

    def _check_format(self) -> None:
        marker = self.path / _FORMAT_FILE
        text = marker.read_text("utf-8-sig", "replace").strip() if marker.is_file() else ""
        if not text:
            self._claim(marker)
        elif not text.startswith(_FORMAT_PREFIX):
            raise StorageError(f"{marker} is damaged, or {self.path} is not a state directory.")
        elif (version := text.removeprefix(_FORMAT_PREFIX)) != str(FORMAT_VERSION):
            raise StorageError(
                f"The state directory {self.path} has format {version}, but this release reads "
                f"format {FORMAT_VERSION}. Upgrade Ropeway, or use another directory."
            )

    def _claim(self, marker: Path) -> None:
        # A new volume has lost+found, and file browsers leave hidden files.
        others = {path.name for path in self.path.glob("[!.]*")} - {_FORMAT_FILE, "lost+found"}
        if others:
            raise StorageError(
                f"{self.path} is not a state directory: it holds '{min(others)}', and has no "
                f"format in a file named '{_FORMAT_FILE}'. Use a new or empty directory."
            )
        with suppress(PermissionError):  # A mounted volume. The folders within are private anyway.
            self.path.chmod(0o700)
        with open(marker, "w", opener=files.open_private) as file:
            print(f"{_FORMAT_PREFIX}{FORMAT_VERSION}", file=file, flush=True)
            os.fsync(file.fileno())
        os.fsync(self._lock)
