"""System shared memory: the regions that clients have registered, each private to its API key.

A region is read and written as a file. Were it mapped, a client that shrank it could kill the
server with SIGBUS.
"""

import os
import stat
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from ropeway.core.errors import InvalidRequestError
from ropeway.server.access import Caller
from ropeway.tensor_models.errors import ReportedError, UnsupportedRequestError

MAX_REGIONS = 1024  # For each API key. Each holds a file open.
_MAX_NAME_CHARACTERS = 255
_FOLDER = Path("/dev/shm")  # Where Linux keeps what `shm_open` makes.


class Span(NamedTuple):
    """Where a request says that a tensor is, within a region."""

    region: str
    offset: int
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Region:
    """A part of a shared memory object. Its file closes when the last request has let go of it."""

    name: str
    key: str
    offset: int
    size_bytes: int
    file: FileIO
    inode: int

    def __del__(self) -> None:
        self.file.close()

    def read(self, span: Span) -> bytes:
        return os.pread(self.file.fileno(), span.size_bytes, self._start_of(span))

    def write(self, span: Span, data: bytes) -> None:
        try:
            written = os.pwrite(self.file.fileno(), data, self._start_of(span))
        except OSError:
            written = -1
        if written != len(data):
            problem = f"cannot write to shared memory region '{self.name}'; is {_FOLDER} full?"
            raise ReportedError(problem, "INTERNAL")

    def _start_of(self, span: Span) -> int:
        if os.fstat(self.file.fileno()).st_size < self.offset + self.size_bytes:
            raise InvalidRequestError(f"shared memory region '{self.name}' has been made smaller")
        return self.offset + span.offset


class SharedMemory:
    """The registered regions. Unless `is_allowed`, it refuses everything."""

    def __init__(self, is_allowed: bool) -> None:
        self.is_allowed = is_allowed
        self._regions: dict[str | None, dict[str, Region]] = {}

    def register(self, caller: Caller, name: str, key: str, offset: int, size_bytes: int) -> None:
        regions = self._regions_of(caller)
        failed = f"failed to register shared memory region '{name}'"
        if not 0 < len(name) <= _MAX_NAME_CHARACTERS:
            raise InvalidRequestError(f"a region's name has 1 to {_MAX_NAME_CHARACTERS} characters")
        if name in regions:
            problem = f"shared memory region '{name}' already in manager"
            raise ReportedError(problem, "ALREADY_EXISTS")
        if len(regions) >= MAX_REGIONS:
            raise InvalidRequestError(f"{failed}: {MAX_REGIONS} are registered already")
        file = _open(key)
        status = os.fstat(file.fileno())
        region = Region(name, key, offset, size_bytes, file, status.st_ino)
        others = (r for rs in self._regions.values() if rs is not regions for r in rs.values())
        if not stat.S_ISREG(status.st_mode) or any(r.inode == region.inode for r in others):
            raise _unable_to_open(key)
        if offset < 0 or size_bytes <= 0 or offset + size_bytes > status.st_size:
            raise InvalidRequestError(
                f"{failed}: invalid args. {size_bytes} bytes at offset {offset} are not within "
                f"the {status.st_size} of '{key}'"
            )
        regions[name] = region

    def unregister(self, caller: Caller, name: str) -> None:
        """With no name, all of the caller's. Requests that are under way still finish."""
        regions = self._regions_of(caller)
        if name:
            regions.pop(name, None)
        else:
            regions.clear()

    def status(self, caller: Caller, name: str) -> list[dict[str, Any]]:
        regions = self._regions_of(caller)
        if name and name not in regions:
            problem = f"Unable to find system shared memory region: '{name}'"
            raise ReportedError(problem, "NOT_FOUND")
        return [
            {"name": r.name, "key": r.key, "offset": r.offset, "byte_size": r.size_bytes}
            for r in ([regions[name]] if name else regions.values())
        ]

    def find(self, caller: Caller, span: Span) -> Region:
        """The caller's region that holds all of the span."""
        region = self._regions_of(caller).get(span.region)
        named = f"shared memory region: '{span.region}'"
        if region is None:
            raise ReportedError(f"Unable to find {named}", "NOT_FOUND")
        if not 0 <= span.offset < region.size_bytes:
            raise InvalidRequestError(f"Invalid offset for {named}")
        if not 0 <= span.size_bytes <= region.size_bytes - span.offset:
            raise InvalidRequestError(f"Invalid offset + byte size for {named}")
        return region

    def require_allowed(self) -> None:
        if not self.is_allowed:
            raise UnsupportedRequestError(
                "Client shared memory is disabled. Start the server with "
                "'--allow-client-shm=true' to enable."
            )

    def _regions_of(self, caller: Caller) -> dict[str, Region]:
        self.require_allowed()
        return self._regions.setdefault(caller.id, {})


def _open(key: str) -> FileIO:
    """Opens it as `shm_open` would: a name with no slash in it, and never through a link."""
    name = key.lstrip("/")
    if "/" in name or len(key) > _MAX_NAME_CHARACTERS:
        raise _unable_to_open(key)
    try:
        return FileIO(os.open(_FOLDER / name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+")
    except (OSError, ValueError):
        raise _unable_to_open(key) from None


def _unable_to_open(key: str) -> ReportedError:
    """One error for every cause, so that it says nothing of what other keys have registered."""
    return ReportedError(
        f"Unable to open shared memory region: '{key[:_MAX_NAME_CHARACTERS]}'. It must be in the "
        f"server's {_FOLDER}, writable by the server, and not registered under another API key",
        "INTERNAL",
    )
