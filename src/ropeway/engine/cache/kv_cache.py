"""The KV cache manager: gives requests their pages and state slots, sharing what is computed.

A page becomes matchable only once the batch that filled it has committed. A request takes a page of
every cache group for each page of its text, and gives back those that leave their group's window.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ropeway.compute.batch import NO_PAGE, NO_SLOT
from ropeway.compute.step_executor import StepExecutor
from ropeway.engine.cache.disk_policy import DiskPolicy
from ropeway.engine.cache.page_pool import PagePool
from ropeway.engine.cache.prefixes import SNAPSHOT_TAG, PrefixMatcher
from ropeway.engine.cache.prompt_scores import adopt_scores, keep_scores, scored_length
from ropeway.engine.cache.retention import Retention
from ropeway.engine.cache.state_slots import StateSlots
from ropeway.engine.cache.transfers import Allocation, Load, Transfers
from ropeway.engine.request_state import RequestState
from ropeway.engine.telemetry.stats import KVCacheStats

_LEAST_RETENTION_SIZE = 16_384
_PREEMPTED_RETENTION_S = 600


class KVCache:
    """The bookkeeping for the memory of `executor`. `is_on_disk` takes a key."""

    def __init__(
        self,
        executor: StepExecutor[Any],
        *,
        reuse_prefixes: bool,
        is_on_disk: Callable[[bytes], bool] | None = None,
    ) -> None:
        windows, slot_count = executor.cache_windows, executor.state_slot_count
        self.page_tokens = executor.page_tokens
        self.retention = Retention(max(2 * executor.page_count, _LEAST_RETENTION_SIZE), self._touch)
        self.pool = PagePool(executor.page_count, self.retention.covers)
        self._prefixes = PrefixMatcher(
            self.page_tokens, windows, has_state=slot_count > 0, are_shared=reuse_prefixes
        )
        self._slot_pool = PagePool(slot_count, self.retention.covers)
        self.slots = StateSlots(self._slot_pool, self._prefixes) if slot_count else None
        self._disk = is_on_disk and DiskPolicy(is_on_disk, self._prefixes, self.pool, self.slots)
        self._group_count = len(windows)
        self._short_context_tokens = executor.short_context_tokens or sys.maxsize
        self._windowed_groups = [(group, size) for group, size in enumerate(windows) if size]
        self.transfers = Transfers()
        """Whoever runs them replaces this."""
        self.loads: dict[Load, RequestState] = {}
        """Those under way."""
        self._query_tokens = self._hit_tokens = self._disk_hit_tokens = 0

    def fits(
        self, req: RequestState, once_released: Sequence[Allocation] = (), spared_pages: int = 0
    ) -> bool:
        """Whether a waiting request's known tokens fit, supposing that these were released."""
        if self.slots and not (self._slot_pool.free_count or once_released):
            return False
        holder_counts = self.pool.holder_counts
        releases = Counter(page for each in once_released for page in each.page_ids)
        del releases[NO_PAGE]
        freed = sum(count == holder_counts[page] for page, count in releases.items())
        length, _ = self._match(req)
        shared = self._matched_pages(req, length).values()
        unheld = sum(holder_counts[page] <= releases.get(page, 0) for page in shared)
        new = (self._length_of(req) - length) * self._group_count
        return unheld + new + spared_pages <= self.pool.free_count + freed

    def pages_to_grow(self, req: RequestState, token_count: int) -> int:
        """What a request takes, beyond its known tokens' pages, to sample up to so many more."""
        known = len(req.work.token_ids)
        # The last token that it samples is never stored.
        end = known + min(token_count, req.work.tokens_left - 1)
        length = max(self._length_of(req), req.capacity // self.page_tokens)
        # A group whose window is full gives back a page for each that it takes.
        growing = self._group_count - sum([size <= known for _, size in self._windowed_groups])
        return max(0, -(-end // self.page_tokens) - length) * growing

    def allocate(self, req: RequestState, running: Iterable[RequestState]) -> None:
        """Give a request that `fits` its slot, and pages for all its known tokens."""
        if self._prefixes.are_shared and not req.channel.admitted:
            self._query_tokens += req.work.prompt_length
        self.skip_cached(req)
        self.stop_keeping(req)
        if self.slots:
            self.slots.choose_checkpoints(req, running)
            if req.slot == NO_SLOT:
                self.slots.resume(req, 0, self.transfers)
        req.capacity = req.computed if self._group_count else sys.maxsize
        while req.capacity < len(req.work.token_ids):
            self.grow(req)
        self._start_load(req, self._prefixes.skippable(req))

    @property
    def can_grow(self) -> bool:
        return self.pool.free_count >= self._group_count

    def grow(self, req: RequestState) -> None:
        req.page_ids += [self.pool.take() for _ in range(self._group_count)]
        req.capacity += self.page_tokens

    def room_ahead(self, req: RequestState, wanted: int, *, spared_pages: int) -> int:
        """How many of `wanted` positions past a request's known tokens it can have pages for."""
        known = len(req.work.token_ids)
        if self.slots:  # a snapshot can be taken only where a segment ends
            wanted = min(wanted, -known % self.page_tokens)
        least_free = (spared_pages + 1) * self._group_count
        while req.capacity < known + wanted and self.pool.free_count >= least_free:
            self.grow(req)
        return max(0, min(wanted, req.capacity - known))

    def skip_cached(self, req: RequestState) -> None:
        """Move a request past the pages that others have computed, swapping them for its own."""
        first = req.computed // self.page_tokens
        length, paged_length = self._match(req)
        if self.slots and paged_length > length and None in self._prefixes.windows:
            req.checkpoints.add(paged_length)  # texts part here, so a third may want to resume here
        if length == first:
            return
        table, pages = req.page_ids, self._matched_pages(req, length)
        table += [NO_PAGE] * (length * self._group_count - len(table))
        for page in pages.values():
            self.pool.share(page)
        self.pool.release([table[place] for place in pages])
        for place, page in pages.items():
            table[place] = page
        for index in range(first, length):
            adopt_scores(req.work, self.pool.scores.get(req.page_hashes[index]), self._end(index))
        if self.slots:
            self.slots.resume(req, length, self.transfers)
        self._jump(req, length)

    def next_page_hash(self, req: RequestState) -> bytes | None:
        """The hash of the page that a request would compute next, if it could skip that page."""
        index = req.computed // self.page_tokens
        return self._prefixes.hash(req, index) if index < self._prefixes.skippable(req) else None

    def advance(self, req: RequestState, computed: int) -> None:
        """Record that a request's positions below `computed` are stored, and scored if need be."""
        before, req.computed = req.computed, computed
        if before // self.page_tokens != computed // self.page_tokens:
            length = self._prefixes.shareable(req, computed)
            self._publish(req, before // self.page_tokens, length)
            if self.slots and computed == length * self.page_tokens:
                self.slots.snapshot(req, length, self.transfers)
        if self._windowed_groups:
            self._give_back_expired(req, before, computed)
        if before < req.work.prompt_length <= computed:
            self._remember(req)

    def finish_loads(self) -> None:
        """Let the requests whose loads have ended go on, from as far as they got."""
        for load, req in list(self.loads.items()):
            if load.loaded_count is None:
                continue
            del self.loads[load]
            if load.abandoned:
                self._release(load.abandoned)
                continue
            req.is_loading = False
            if load.loaded_count < len(load.targets):
                self._start_load(req, load.length - 1)
                continue
            first = req.computed // self.page_tokens
            self._disk_hit_tokens += self._jump(req, load.length)
            self._publish(req, first, load.length)
            if self.slots:
                req.checkpoints.add(load.length)
                self.slots.snapshot(req, load.length, self.transfers)

    def keep_for_return(self, req: RequestState) -> None:
        """Have a preempted request's pages outlast finished ones', until it runs or ends."""
        length = self._prefixes.shareable(req, req.computed)
        if length and self.pool.can_retain(length * self._group_count):
            self.retention.keep(req.arrival, req.page_hashes[:length], _PREEMPTED_RETENTION_S)

    def stop_keeping(self, req: RequestState) -> None:
        self.retention.release(req.arrival)

    def free(self, req: RequestState) -> None:
        """Take back a request's pages and slot: at once, unless a load is writing to them."""
        self._remember(req)
        allocation = Allocation(req.page_ids, req.slot)
        if req.is_loading:  # its latest load, since one that it abandoned may be under way too
            load = next(each for each in reversed(self.loads) if self.loads[each] is req)
            load.abandoned = allocation
        else:
            self._release(allocation)
        req.page_ids, req.slot, req.is_loading = [], NO_SLOT, False
        req.computed = req.capacity = 0

    def pending_releases(self) -> list[Allocation]:
        """What stopped requests will give back once their loads end."""
        return [load.abandoned for load in self.loads if load.abandoned]

    def forget_private_pages(self, req: RequestState) -> None:
        """The last of a request's choices has ended."""
        if not self._prefixes.are_shared:
            length = self._prefixes.shareable(req, req.work.prompt_length)
            namings = [req]
            if length and self._short_context_tokens < sys.maxsize:  # a choice may have outgrown it
                namings.append(replace(req, is_long=not req.is_long, page_hashes=[]))
            for named in namings:
                for _, key in self._prefixes.pages(named, 0, length):
                    self.pool.forget(key)
                for page_hash in named.page_hashes:
                    self._slot_pool.forget(page_hash + SNAPSHOT_TAG)

    def stats(self) -> KVCacheStats:
        return KVCacheStats(
            page_tokens=self.page_tokens,
            total_pages=len(self.pool.holder_counts),
            used_pages=self.pool.used_count,
            cached_pages=self.pool.cached_count,
            retained_pages=self.pool.retained_count,
            prefix_query_tokens=self._query_tokens,
            prefix_hit_tokens=self._hit_tokens,
            disk_hit_tokens=self._disk_hit_tokens,
            evicted_pages=self.pool.evictions,
            used_state_slots=self._slot_pool.used_count,
            snapshots=self._slot_pool.cached_count,
        )

    def _release(self, allocation: Allocation) -> None:
        self.pool.release(allocation.page_ids)
        if allocation.slot != NO_SLOT:
            self._slot_pool.release((allocation.slot,))

    def _length_of(self, req: RequestState) -> int:
        return -(-len(req.work.token_ids) // self.page_tokens)

    def _end(self, index: int) -> int:
        return (index + 1) * self.page_tokens

    def _has(self, key: bytes) -> bool:
        return key in self.pool or key in self._slot_pool

    def _match(self, req: RequestState) -> tuple[int, int]:
        """How many pages a request could go on from, and how many but for windows and state."""
        prefixes = self._prefixes
        length = prefixes.unbroken(req, prefixes.skippable(req), self._has)
        if req.work.first_unscored_position is not None:
            kept = [self.pool.scores.get(prefixes.hash(req, index)) for index in range(length)]
            length = scored_length(req.work, kept, self.page_tokens)
        return prefixes.resumable(req, length, self._has), length

    def _matched_pages(self, req: RequestState, length: int) -> dict[int, int]:
        """By their places in the request's page table."""
        first, position = req.computed // self.page_tokens, length * self.page_tokens
        keys = self._prefixes.pages(req, first, length, seen_from=position)
        return {place: page for place, key in keys if (page := self.pool.find(key)) is not None}

    def _jump(self, req: RequestState, length: int) -> int:
        """Move a request to the end of a prefix that it now has. Returns the tokens hit."""
        position = length * self.page_tokens
        self._give_back_expired(req, req.computed, position)
        # Finding its own work again after a preemption is no hit.
        done = max(req.computed, req.ever_computed)
        hits = max(0, min(position, req.work.prompt_length) - done)
        req.work.cached_tokens += hits
        self._hit_tokens += hits
        req.computed = position
        return hits

    def _give_back_expired(self, req: RequestState, before: int, position: int) -> None:
        table, first_in_window = req.page_ids, self._prefixes.first_in_window
        for group, window in self._windowed_groups:
            for index in range(first_in_window(window, before), first_in_window(window, position)):
                place = index * self._group_count + group
                self.pool.release((table[place],))
                table[place] = NO_PAGE

    def _publish(self, req: RequestState, first: int, length: int) -> None:
        for place, key in self._prefixes.pages(req, first, length):
            if req.page_ids[place] != NO_PAGE:
                self.pool.publish(req.page_ids[place], key)
        # A short prompt keeps its scores when its text grows long, but they do not suit the pages.
        has_outgrown = req.is_long and req.work.prompt_length <= self._short_context_tokens
        if req.work.prompt_logprobs and not (req.work.sampling.choice or has_outgrown):
            for index in range(first, length):
                if (key := req.page_hashes[index]) in self.pool:
                    keep_scores(req.work, self.pool.scores, key, self._end(index), self.page_tokens)

    def _remember(self, req: RequestState) -> None:
        """Retain and save a request's text, when its prompt is done and when it stops."""
        request, length = req.work.request, req.computed // self.page_tokens
        if not (length and self._prefixes.are_shared):
            return
        if request.prompt_cache_key and request.prompt_cache_retention_s:
            owner = request.prompt_cache_key, request.cache_salt
            self.retention.keep(owner, req.page_hashes[:length], request.prompt_cache_retention_s)
        if self._disk and (save := self._disk.save(req)):
            self.transfers.saves.append(save)

    def _start_load(self, req: RequestState, limit: int) -> None:
        if self._disk and (load := self._disk.load(req, limit)):
            req.is_loading = True
            self.loads[load] = req
            self.transfers.loads.append(load)

    def _touch(self, page_hash: bytes) -> None:
        for tag in self._prefixes.group_tags:
            self.pool.touch(page_hash + tag)
        self._slot_pool.touch(page_hash + SNAPSHOT_TAG)
