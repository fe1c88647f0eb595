"""Gives jobs their KV pages and state slots, sharing whatever is already computed.

A page becomes matchable only once the batch that filled it has committed. A job takes a page of
every cache group for each page of its text, and gives back those that leave their group's window.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ropeway.compute.batch import NO_PAGE, NO_SLOT
from ropeway.compute.step_executor import StepExecutor
from ropeway.engine.cache.disk_policy import DiskOrders
from ropeway.engine.cache.page_pool import PagePool
from ropeway.engine.cache.prefixes import SNAPSHOT_TAG, Prefixes
from ropeway.engine.cache.prompt_scores import adopt_scores, keep_scores, scored_length
from ropeway.engine.cache.retention import Retention
from ropeway.engine.cache.state_slots import StateSlots
from ropeway.engine.cache.transfers import Holding, Load, Transfers
from ropeway.engine.job import Job
from ropeway.engine.telemetry.stats import KVCacheStats

_LEAST_RETENTION_SIZE = 16_384
_PREEMPTED_RETENTION_S = 600


class KVCache:
    """It reads only the sizes of `executor`. `is_on_disk` takes a key."""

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
        self._prefixes = Prefixes(
            self.page_tokens, windows, has_state=slot_count > 0, are_shared=reuse_prefixes
        )
        self._slot_pool = PagePool(slot_count, self.retention.covers)
        self.slots = StateSlots(self._slot_pool, self._prefixes) if slot_count else None
        self._disk = is_on_disk and DiskOrders(is_on_disk, self._prefixes, self.pool, self.slots)
        self._group_count = len(windows)
        self._short_context_tokens = executor.short_context_tokens or sys.maxsize
        self._windowed_groups = [(group, size) for group, size in enumerate(windows) if size]
        self.transfers = Transfers()
        """Whoever runs them replaces this."""
        self.loads: dict[Load, Job] = {}
        """Those under way."""
        self._query_tokens = self._hit_tokens = self._disk_hit_tokens = 0

    def fits(self, job: Job, once_released: Sequence[Holding] = (), spared_pages: int = 0) -> bool:
        """Whether a waiting job's known tokens fit, supposing that these were released."""
        if self.slots and not (self._slot_pool.free_count or once_released):
            return False
        holder_counts = self.pool.holder_counts
        releases = Counter(page for each in once_released for page in each.page_ids)
        del releases[NO_PAGE]
        freed = sum(count == holder_counts[page] for page, count in releases.items())
        length, _ = self._match(job)
        shared = self._matched_pages(job, length).values()
        unheld = sum(holder_counts[page] <= releases.get(page, 0) for page in shared)
        new = (self._length_of(job) - length) * self._group_count
        return unheld + new + spared_pages <= self.pool.free_count + freed

    def pages_to_grow(self, job: Job, token_count: int) -> int:
        """What a job takes, beyond its known tokens' pages, to sample up to so many more."""
        known = len(job.work.token_ids)
        # The last token that it samples is never stored.
        end = known + min(token_count, job.work.tokens_left - 1)
        length = max(self._length_of(job), job.capacity // self.page_tokens)
        # A group whose window is full gives back a page for each that it takes.
        growing = self._group_count - sum([size <= known for _, size in self._windowed_groups])
        return max(0, -(-end // self.page_tokens) - length) * growing

    def allocate(self, job: Job, running: Iterable[Job]) -> None:
        """Give a job that `fits` its slot, and pages for all its known tokens."""
        if self._prefixes.are_shared and not job.channel.admitted:
            self._query_tokens += job.work.prompt_length
        self.skip_cached(job)
        self.stop_keeping(job)
        if self.slots:
            self.slots.choose_checkpoints(job, running)
            if job.slot == NO_SLOT:
                self.slots.resume(job, 0, self.transfers)
        job.capacity = job.computed if self._group_count else sys.maxsize
        while job.capacity < len(job.work.token_ids):
            self.grow(job)
        self._start_load(job, self._prefixes.skippable(job))

    @property
    def can_grow(self) -> bool:
        return self.pool.free_count >= self._group_count

    def grow(self, job: Job) -> None:
        job.page_ids += [self.pool.take() for _ in range(self._group_count)]
        job.capacity += self.page_tokens

    def room_ahead(self, job: Job, wanted: int, *, spared_pages: int) -> int:
        """How many of `wanted` positions past a job's known tokens it can have pages for."""
        known = len(job.work.token_ids)
        if self.slots:  # a snapshot can be taken only where a segment ends
            wanted = min(wanted, -known % self.page_tokens)
        least_free = (spared_pages + 1) * self._group_count
        while job.capacity < known + wanted and self.pool.free_count >= least_free:
            self.grow(job)
        return max(0, min(wanted, job.capacity - known))

    def skip_cached(self, job: Job) -> None:
        """Move a job past the pages that others have computed, swapping them for its own."""
        first = job.computed // self.page_tokens
        length, paged_length = self._match(job)
        if self.slots and paged_length > length and None in self._prefixes.windows:
            job.checkpoints.add(paged_length)  # texts part here, so a third may want to resume here
        if length == first:
            return
        table, pages = job.page_ids, self._matched_pages(job, length)
        table += [NO_PAGE] * (length * self._group_count - len(table))
        for page in pages.values():
            self.pool.share(page)
        self.pool.release([table[place] for place in pages])
        for place, page in pages.items():
            table[place] = page
        for index in range(first, length):
            adopt_scores(job.work, self.pool.scores.get(job.page_hashes[index]), self._end(index))
        if self.slots:
            self.slots.resume(job, length, self.transfers)
        self._jump(job, length)

    def next_page_hash(self, job: Job) -> bytes | None:
        """The hash of the page that a job would compute next, if it could skip that page."""
        index = job.computed // self.page_tokens
        return self._prefixes.hash(job, index) if index < self._prefixes.skippable(job) else None

    def advance(self, job: Job, computed: int) -> None:
        """Record that a job's positions below `computed` are stored, and scored if need be."""
        before, job.computed = job.computed, computed
        if before // self.page_tokens != computed // self.page_tokens:
            length = self._prefixes.shareable(job, computed)
            self._publish(job, before // self.page_tokens, length)
            if self.slots and computed == length * self.page_tokens:
                self.slots.snapshot(job, length, self.transfers)
        if self._windowed_groups:
            self._give_back_expired(job, before, computed)
        if before < job.work.prompt_length <= computed:
            self._remember(job)

    def finish_loads(self) -> None:
        """Let the jobs whose loads have ended go on, from as far as they got."""
        for load, job in list(self.loads.items()):
            if load.loaded_count is None:
                continue
            del self.loads[load]
            if load.abandoned:
                self._release(load.abandoned)
                continue
            job.is_loading = False
            if load.loaded_count < len(load.targets):
                self._start_load(job, load.length - 1)
                continue
            first = job.computed // self.page_tokens
            self._disk_hit_tokens += self._jump(job, load.length)
            self._publish(job, first, load.length)
            if self.slots:
                job.checkpoints.add(load.length)
                self.slots.snapshot(job, load.length, self.transfers)

    def keep_for_return(self, job: Job) -> None:
        """Have a preempted job's pages outlast those of finished ones, until it runs or ends."""
        length = self._prefixes.shareable(job, job.computed)
        if length and self.pool.can_retain(length * self._group_count):
            self.retention.keep(job.arrival, job.page_hashes[:length], _PREEMPTED_RETENTION_S)

    def stop_keeping(self, job: Job) -> None:
        self.retention.release(job.arrival)

    def free(self, job: Job) -> None:
        """Take back a job's pages and slot: at once, unless a load is writing to them."""
        self._remember(job)
        holding = Holding(job.page_ids, job.slot)
        if job.is_loading:  # its latest load, since one that it abandoned may be under way too
            load = next(each for each in reversed(self.loads) if self.loads[each] is job)
            load.abandoned = holding
        else:
            self._release(holding)
        job.page_ids, job.slot, job.is_loading = [], NO_SLOT, False
        job.computed = job.capacity = 0

    def pending_releases(self) -> list[Holding]:
        """What stopped jobs will give back once their loads end."""
        return [load.abandoned for load in self.loads if load.abandoned]

    def forget_private_pages(self, job: Job) -> None:
        """The last of a request's choices has ended."""
        if not self._prefixes.are_shared:
            length = self._prefixes.shareable(job, job.work.prompt_length)
            namings = [job]
            if length and self._short_context_tokens < sys.maxsize:  # a choice may have outgrown it
                namings.append(replace(job, is_long=not job.is_long, page_hashes=[]))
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

    def _release(self, holding: Holding) -> None:
        self.pool.release(holding.page_ids)
        if holding.slot != NO_SLOT:
            self._slot_pool.release((holding.slot,))

    def _length_of(self, job: Job) -> int:
        return -(-len(job.work.token_ids) // self.page_tokens)

    def _end(self, index: int) -> int:
        return (index + 1) * self.page_tokens

    def _has(self, key: bytes) -> bool:
        return key in self.pool or key in self._slot_pool

    def _match(self, job: Job) -> tuple[int, int]:
        """How many pages a job could go on from, and how many but for windows and state."""
        prefixes = self._prefixes
        length = prefixes.unbroken(job, prefixes.skippable(job), self._has)
        if job.work.first_unscored_position is not None:
            kept = [self.pool.scores.get(prefixes.hash(job, index)) for index in range(length)]
            length = scored_length(job.work, kept, self.page_tokens)
        return prefixes.resumable(job, length, self._has), length

    def _matched_pages(self, job: Job, length: int) -> dict[int, int]:
        """By their places in the job's page table."""
        first, position = job.computed // self.page_tokens, length * self.page_tokens
        keys = self._prefixes.pages(job, first, length, seen_from=position)
        return {place: page for place, key in keys if (page := self.pool.find(key)) is not None}

    def _jump(self, job: Job, length: int) -> int:
        """Move a job to the end of a prefix that it now has. Returns how many tokens were hits."""
        position = length * self.page_tokens
        self._give_back_expired(job, job.computed, position)
        # Finding its own work again after a preemption is no hit.
        done = max(job.computed, job.ever_computed)
        hits = max(0, min(position, job.work.prompt_length) - done)
        job.work.cached_tokens += hits
        self._hit_tokens += hits
        job.computed = position
        return hits

    def _give_back_expired(self, job: Job, before: int, position: int) -> None:
        table, first_in_window = job.page_ids, self._prefixes.first_in_window
        for group, window in self._windowed_groups:
            for index in range(first_in_window(window, before), first_in_window(window, position)):
                place = index * self._group_count + group
                self.pool.release((table[place],))
                table[place] = NO_PAGE

    def _publish(self, job: Job, first: int, length: int) -> None:
        for place, key in self._prefixes.pages(job, first, length):
            if job.page_ids[place] != NO_PAGE:
                self.pool.publish(job.page_ids[place], key)
        # A short prompt keeps its scores when its text grows long, but they do not suit the pages.
        has_outgrown = job.is_long and job.work.prompt_length <= self._short_context_tokens
        if job.work.prompt_logprobs and not (job.work.sampling.choice or has_outgrown):
            for index in range(first, length):
                if (key := job.page_hashes[index]) in self.pool:
                    keep_scores(job.work, self.pool.scores, key, self._end(index), self.page_tokens)

    def _remember(self, job: Job) -> None:
        """Retain and save a job's text, when its prompt is done and when it stops."""
        request, length = job.work.request, job.computed // self.page_tokens
        if not (length and self._prefixes.are_shared):
            return
        if request.prompt_cache_key and request.prompt_cache_retention_s:
            owner = request.prompt_cache_key, request.cache_salt
            self.retention.keep(owner, job.page_hashes[:length], request.prompt_cache_retention_s)
        if self._disk and (save := self._disk.save(job)):
            self.transfers.saves.append(save)

    def _start_load(self, job: Job, limit: int) -> None:
        if self._disk and (load := self._disk.load(job, limit)):
            job.is_loading = True
            self.loads[load] = job
            self.transfers.loads.append(load)

    def _touch(self, page_hash: bytes) -> None:
        for tag in self._prefixes.group_tags:
            self.pool.touch(page_hash + tag)
        self._slot_pool.touch(page_hash + SNAPSHOT_TAG)
