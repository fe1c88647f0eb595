"""Gives jobs their KV pages, sharing those whose contents are already computed.

A full page is known by a hash of its tokens and of the page before it, so equal hashes mean equal
text from position 0. A page becomes matchable only once the batch that filled it has committed.

The choices of one request share its prompt in the same way. With the prefix cache off, they do so
under a salt that is theirs alone.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import chain

from ropeway.core.results import TokenLogprob
from ropeway.generation.job import Job
from ropeway.generation.page_pool import PagePool
from ropeway.generation.prompt_scores import PageScores, copied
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
        for index, page in enumerate(pages, first):
            self.pool.share(page)
            self._adopt_scores(job, index, page)
        self.pool.release(job.page_ids[first:end])
        job.page_ids[first:end] = pages
        position = end * self.page_tokens
        # Finding its own work again after a preemption is no hit.
        hits = min(position, job.work.prompt_length) - max(job.computed, job.ever_computed)
        if hits > 0:
            job.work.cached_tokens += hits
            self._hit_tokens += hits
        job.planned = job.computed = position

    def room_ahead(self, job: Job, wanted: int, *, spared_pages: int) -> int:
        """How many of `wanted` positions past a job's known tokens it can have pages for."""
        known, size = len(job.work.token_ids), self.page_tokens
        while len(job.page_ids) * size < known + wanted and self.pool.free_count > spared_pages:
            job.page_ids.append(self.pool.take())
        return max(0, min(wanted, len(job.page_ids) * size - known))

    def next_page_hash(self, job: Job) -> bytes | None:
        """The hash of the page that a job would compute next, if it could skip that page."""
        index = job.planned // self.page_tokens
        return self._hash(job, index) if index < self._skippable_pages(job) else None

    def advance(self, job: Job, computed: int) -> None:
        """Record that a job's positions below `computed` are stored, and scored if need be."""
        if job.computed // self.page_tokens != computed // self.page_tokens:
            self._publish(job, job.page_ids, job.computed, computed)
        job.computed = computed

    def forget_private_pages(self, job: Job) -> None:
        """The last of a request's choices has ended."""
        if not self._reuse_prefixes:
            for index in range(self._shareable_pages(job, job.work.prompt_length)):
                self.pool.forget(self._hash(job, index))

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

    def _shareable_pages(self, job: Job, token_count: int) -> int:
        if self._reuse_prefixes:
            return token_count // self.page_tokens
        work = job.work
        return min(token_count, work.prompt_length) // self.page_tokens if work.request.n > 1 else 0

    def _skippable_pages(self, job: Job) -> int:
        """The last token is always computed, since its logits are needed."""
        return self._shareable_pages(job, len(job.work.token_ids) - 1)

    def _publish(self, job: Job, page_ids: Sequence[int], start: int, end: int) -> None:
        size = self.page_tokens
        for index in range(start // size, self._shareable_pages(job, end)):
            page = self.pool.publish(page_ids[index], self._hash(job, index))
            known = (job.work.prompt_logprobs or [])[index * size + 1 : (index + 1) * size + 1]
            if len(known) == size and not job.work.sampling.choice:
                scores = [score for score in known if score]
                self.pool.scores.setdefault(page, PageScores()).keep(scores)

    def _match(self, job: Job) -> list[int]:
        """The cached pages that continue a job from its first unfinished one."""
        pages = []
        for index in range(job.computed // self.page_tokens, self._skippable_pages(job)):
            page = self.pool.find(self._hash(job, index))
            if page is None or self._missing_scores(job, index, page) is None:
                break
            pages.append(page)
        return pages

    def _missing_scores(self, job: Job, index: int, page: int) -> Sequence[TokenLogprob] | None:
        """The page's scores that the job has yet to get, or None if they aren't kept."""
        work, end = job.work, (index + 1) * self.page_tokens
        unscored = work.first_unscored_position
        if unscored is None or unscored >= end:
            return ()
        kept = self.pool.scores.get(page)
        scores = kept.find(work.token_ids[end], work.request.prompt_logprobs or 0) if kept else None
        return scores and scores[unscored - end :]

    def _adopt_scores(self, job: Job, index: int, page: int) -> None:
        work = job.work
        if work.prompt_logprobs and (scores := self._missing_scores(job, index, page)):
            work.prompt_logprobs += copied(scores, work.request.prompt_logprobs)

    def _hash(self, job: Job, index: int) -> bytes:
        hashes = job.page_hashes
        while len(hashes) <= index:
            start = len(hashes) * self.page_tokens
            tokens = array("i", job.work.token_ids[start : start + self.page_tokens])
            before = hashes[-1] if hashes else self._root_hash(job)
            hashes.append(sha256(b"page" + before + tokens.tobytes()).digest())
        return hashes[index]

    def _root_hash(self, job: Job) -> bytes:
        """Tagged differently from a page, so that no salt can pose as one."""
        work = job.work
        salt = work.request.cache_salt if self._reuse_prefixes else work.request_id
        return sha256(f"salt{'' if salt is None else salt}".encode()).digest()
