"""Movements of pages and state that the scheduler asks for, to be started ahead of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ropeway.engine.cache.page_pool import PagePool


class Holding(NamedTuple):
    """What a job had when it stopped running."""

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
    sources: Sequence[Source]
    """One text's, from its start."""
    keep_s: float
    owner: str | None


@dataclass(slots=True, eq=False)
class Load:
    """Fills a job's own pages and slot from disk, while it waits and others run."""

    length: int
    """Of the prefix, in pages."""
    targets: Sequence[tuple[bytes, int]]
    """Keys and the rows to read them into: pages from the start, and last any state."""
    loaded_count: int | None = None
    """Set last of all, by the thread that reads."""
    abandoned: Holding | None = None
    """Set if its job stops running, and released only once nothing writes to it any more."""


@dataclass(slots=True)
class Transfers:
    """Copies come first, since saves read their destinations and loads may overwrite them."""

    slot_copies: list[tuple[int, int]] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.slot_copies or self.saves or self.loads)
