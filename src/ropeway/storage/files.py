"""The one kind of file that holds data: contents, then a checksum of the entry's key and them.

A file is written aside and renamed into place, so a kill leaves the old one or the new one. The
checksum catches what a power cut or a bad disk leaves, and a file that has been given another name.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TypeAlias

import xxhash

Bytes: TypeAlias = bytes | bytearray | memoryview
"""Contiguous memory. For a numpy array, pass `array.data`."""

CHECKSUM_BYTES = 16
KEY_BYTES = 32
_BLOCK_BYTES = 4096


class DamagedFileError(OSError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged")


def bytes_on_disk(file_bytes: int) -> int:
    return -(-file_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


def file_bytes_for(parts: Sequence[Bytes]) -> int:
    return sum(memoryview(part).nbytes for part in parts) + CHECKSUM_BYTES


def make_private_folder(path: Path) -> None:
    path.mkdir(mode=0o700, exist_ok=True)
    path.chmod(0o700)  # It may have been restored from a copy that lost its permissions.


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextmanager
def syncing(folder: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that makes the folder's renames and removals outlast a power cut.

    Enter it before making them, so that a lack of descriptors fails while nothing has changed.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield lambda: os.fsync(descriptor)
    finally:
        os.close(descriptor)


def list_entries(folder: Path) -> Iterator[tuple[bytes, os.stat_result]]:
    """The key and status of each file that is named as an entry is."""
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(ValueError, FileNotFoundError):
                key = bytes.fromhex(entry.name)
                if len(key) == KEY_BYTES and entry.name == key.hex() and entry.is_file():
                    yield key, entry.stat()


def _checksum(key: bytes, parts: Sequence[Bytes]) -> bytes:
    digest = xxhash.xxh3_128(key)
    for part in parts:
        digest.update(part)
    return digest.digest()


def read_checked(path: Path, key: bytes) -> bytes:
    data = path.read_bytes()
    contents = data[:-CHECKSUM_BYTES]
    if data[-CHECKSUM_BYTES:] != _checksum(key, [contents]):
        raise DamagedFileError(path)
    return contents


def read_checked_into(path: Path, key: bytes, parts: Sequence[bytearray | memoryview]) -> None:
    """Fill `parts`, which must be as long as the contents, with no copy in between."""
    ending = bytearray(CHECKSUM_BYTES + 1)  # The spare byte shows a file that is too long.
    with open(path, "rb", buffering=0) as file:
        read_bytes = os.readv(file.fileno(), [*parts, ending])
    if read_bytes != file_bytes_for(parts) or ending[:-1] != _checksum(key, parts):
        raise DamagedFileError(path)


class Drafts:
    """The folder in which files are written. What a killed process left there is removed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = count()
        make_private_folder(folder)
        for leftover in folder.iterdir():
            leftover.unlink()

    @contextmanager
    def written(self, key: bytes, parts: Sequence[Bytes], *, sync: bool = False) -> Iterator[Path]:
        """Gives a finished file, to be renamed. Nothing is left if the writing or that fails."""
        path = self._folder / str(next(self._numbers))
        try:
            with open(path, "wb", opener=open_private) as file:
                file.writelines([*parts, _checksum(key, parts)])
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            yield path
        except OSError:
            with suppress(OSError):
                path.unlink()
            raise
