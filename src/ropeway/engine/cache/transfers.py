"""Movements of pages and state that the scheduler asks for, to be started ahead of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ropeway.engine.cache.page_pool import PagePool


class Allocation(NamedTuple):
    """The pages and the state slot that one request holds."""

    page_ids: Sequence[int]
    slot: int


class Source(NamedTuple):
    """A matchable page or snapshot. Nothing pins it, so it may be gone when its turn comes."""

    key: bytes
    pool: PagePool
    row: int
    version: int

    @property
    def is_intact(self) -> bool:
        return self.pool.versions[self.row] == self.version


class Save(NamedTuple):
    """A write of one text's pages and snapshots to disk."""

    sources: Sequence[Source]
    """From the text's start."""
    keep_s: float
    owner: str | None


@dataclass(slots=True, eq=False)
class Load:
    """A read from disk into a request's own pages and slot, while it waits and others run."""

    length: int
    """Of the prefix, in pages."""
    targets: Sequence[tuple[bytes, int]]
    """Keys and the rows to read them into: pages from the start, and last any state."""
    loaded_count: int | None = None
    """Set last of all, by the thread that reads."""
    abandoned: Allocation | None = None
    """Set if its request stops running, and released only once nothing writes to it any more."""


@dataclass(slots=True)
class Transfers:
    """One tick's transfers. Copies go first: saves read what they write, and loads overwrite it."""

    slot_copies: list[tuple[int, int]] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.slot_copies or self.saves or self.loads)
