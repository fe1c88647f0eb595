"""Gives jobs their KV pages, sharing those whose contents are already computed.

A full page is known by a hash of its tokens and of the page before it, so equal hashes mean equal
text from position 0. A page becomes matchable only once the batch that filled it has committed.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import chain

from ropeway.generation.job import Job
from ropeway.generation.page_pool import PagePool
from ropeway.generation.stats import KVCacheStats


class KVCache:
    def __init__(self, page_count: int, page_tokens: int, *, reuse_prefixes: bool) -> None:
        self.pool = PagePool(page_count)
        self.page_tokens = page_tokens
        self._reuse_prefixes = reuse_prefixes
        self._query_tokens = 0
        self._hit_tokens = 0

    def fits(self, job: Job, once_released: Iterable[Sequence[int]] = ()) -> bool:
        """Whether a waiting job's known tokens fit, supposing that these pages were released."""
        holder_counts = self.pool.holder_counts
        releases = Counter(chain.from_iterable(once_released))
        freed = sum(count == holder_counts[page] for page, count in releases.items())
        still_held = sum(holder_counts[page] > releases.get(page, 0) for page in self._match(job))
        return self._pages_for(job) - still_held <= self.pool.free_count + freed

    def allocate(self, job: Job) -> None:
        """Give a job that `fits` pages for all its known tokens."""
        if self._reuse_prefixes and not job.channel.admitted:
            self._query_tokens += job.work.prompt_length
        self.skip_cached(job)
        job.page_ids += [self.pool.take() for _ in range(self._pages_for(job) - len(job.page_ids))]

    def skip_cached(self, job: Job) -> None:
        """Move a job past the pages that others have computed, swapping them for its own."""
        if job.planned != job.computed or not (pages := self._match(job)):
            return
        first = job.computed // self.page_tokens
        end = first + len(pages)
        for page in pages:
            self.pool.share(page)
        self.pool.release(job.page_ids[first:end])
        job.page_ids[first:end] = pages
        position = end * self.page_tokens
        # Finding its own work again after a preemption is no hit.
        hits = min(position, job.work.prompt_length) - max(job.computed, job.ever_computed)
        if hits > 0:
            job.work.cached_tokens += hits
            self._hit_tokens += hits
        job.planned = job.computed = position

    def next_page_hash(self, job: Job) -> bytes | None:
        """The hash of the page that a job would compute next, if it could skip that page."""
        index = job.planned // self.page_tokens
        return self._hash(job, index) if index < self._skippable_pages(job) else None

    def advance(self, job: Job, computed: int) -> None:
        """Record that a job's positions below `computed` are stored."""
        if self._reuse_prefixes:
            for index in range(job.computed // self.page_tokens, computed // self.page_tokens):
                self.pool.publish(job.page_ids[index], self._hash(job, index))
        job.computed = computed

    def stats(self) -> KVCacheStats:
        total_pages = len(self.pool.holder_counts)
        return KVCacheStats(
            page_tokens=self.page_tokens,
            total_pages=total_pages,
            used_pages=total_pages - self.pool.free_count,
            cached_pages=self.pool.cached_count,
            prefix_query_tokens=self._query_tokens,
            prefix_hit_tokens=self._hit_tokens,
            evicted_pages=self.pool.evictions,
        )

    def _pages_for(self, job: Job) -> int:
        return -(-len(job.work.token_ids) // self.page_tokens)

    def _skippable_pages(self, job: Job) -> int:
        return job.skippable_tokens // self.page_tokens if self._reuse_prefixes else 0

    def _match(self, job: Job) -> list[int]:
        """The cached pages that continue a job from its first unfinished one."""
        pages = []
        for index in range(job.computed // self.page_tokens, self._skippable_pages(job)):
            page = self.pool.find(self._hash(job, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def _hash(self, job: Job, index: int) -> bytes:
        hashes = job.page_hashes
        while len(hashes) <= index:
            start = len(hashes) * self.page_tokens
            tokens = array("i", job.work.token_ids[start : start + self.page_tokens])
            before = hashes[-1] if hashes else _root_hash(job.work.request.cache_salt)
            hashes.append(sha256(b"page" + before + tokens.tobytes()).digest())
        return hashes[index]


def _root_hash(salt: str | None) -> bytes:
    """Tagged differently from a page, so that no salt can pose as one."""
    return sha256(b"salt" + (salt or "").encode()).digest()
