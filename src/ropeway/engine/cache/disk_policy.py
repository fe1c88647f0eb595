"""What of a request goes to disk, and what comes back for it. `DiskTier` does the work."""

from collections.abc import Callable

from ropeway.engine.cache.page_pool import PagePool
from ropeway.engine.cache.prefixes import PrefixMatcher
from ropeway.engine.cache.state_slots import StateSlots
from ropeway.engine.cache.transfers import Load, Save, Source
from ropeway.engine.request_state import RequestState

# A snapshot is as large as hundreds of tokens' pages, so a shorter text is not worth its writing.
_LEAST_SNAPSHOT_PAGES = 8


class DiskPolicy:
    """Plans saves and loads, with no I/O. `is_on_disk` takes a key."""

    def __init__(
        self,
        is_on_disk: Callable[[bytes], bool],
        prefixes: PrefixMatcher,
        pool: PagePool,
        slots: StateSlots | None,
    ) -> None:
        self._is_on_disk = is_on_disk
        self._prefixes = prefixes
        self._pool = pool
        self._slots = slots

    def save(self, req: RequestState) -> Save | None:
        """All that memory has of a request's text. What is on disk already only counts as used."""
        request = req.work.request
        if not request.save_pages:
            return None
        length = req.computed // self._prefixes.page_tokens
        snapshots: list[Source] = []
        if slots := self._slots:
            lengths = self._snapshots_worth_saving(req, length, slots)
            length = max(lengths, default=0)
            snapshots = _sources(slots.pool, [self._prefixes.snapshot_key(req, n) for n in lengths])
        pages = _sources(self._pool, [key for _, key in self._prefixes.pages(req, 0, length)])
        keep_s = request.prompt_cache_retention_s if request.prompt_cache_key else 0.0
        return Save(pages + snapshots, keep_s, request.page_owner) if pages or snapshots else None

    def load(self, req: RequestState, limit: int) -> Load | None:
        """The longest prefix on disk, of at most `limit` pages, if the request lacks it."""
        if req.work.first_unscored_position is not None:  # logprobs are kept only in memory
            return None
        prefixes, has = self._prefixes, self._is_on_disk
        own = req.computed // prefixes.page_tokens
        length = prefixes.resumable(req, prefixes.unbroken(req, limit, has), has)
        if length == own:
            return None
        pages = prefixes.pages(req, own, length, seen_from=length * prefixes.page_tokens)
        targets = [(key, req.page_ids[place]) for place, key in pages]
        if self._slots:
            targets.append((prefixes.snapshot_key(req, length), req.slot))
        return Load(length, targets)

    def _snapshots_worth_saving(
        self, req: RequestState, length: int, slots: StateSlots
    ) -> list[int]:
        """The first, which other texts may share, and those that the next turn may resume from."""
        found = [
            each
            for each in range(_LEAST_SNAPSHOT_PAGES, length + 1)
            if self._prefixes.snapshot_key(req, each) in slots.pool
        ]
        return [each for each in found if each in (found[0], slots.prompt_end(req), found[-1])]


def _sources(pool: PagePool, keys: list[bytes]) -> list[Source]:
    rows = zip(keys, map(pool.find, keys), strict=True)
    return [Source(key, pool, row, pool.versions[row]) for key, row in rows if row is not None]
