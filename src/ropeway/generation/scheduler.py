"""Continuous batching: decides which tokens of which requests each tick computes.

A tick gives decoding jobs their next page, admits, then funds decodes and, up to a budget, prefill.
`plan` may run ahead of `commit`. A job that stops running meanwhile leaves a stale segment, which
is ignored, and its pages are released only when the last batch that could use them commits.
"""

from collections import deque
from itertools import count

from ropeway.compute.batch import NO_TOKEN, SAMPLE, Segment, StepResult
from ropeway.core.errors import ExecutionError
from ropeway.generation.intake import GenerationChannel, Intake
from ropeway.generation.job import Job
from ropeway.generation.kv_cache import KVCache
from ropeway.generation.pacing import Pacer
from ropeway.generation.settings import EngineSettings
from ropeway.generation.tick import Tick, TickOutcome
from ropeway.generation.transcript import TokenTranscript


class StepScheduler(Intake[Job, TokenTranscript]):
    """Each request's prompt and output together must fit in the pool."""

    def __init__(
        self,
        settings: EngineSettings,
        *,
        page_count: int,
        page_tokens: int,
        attention_break_even_tokens: int,
    ) -> None:
        super().__init__(settings)
        self.cache = KVCache(page_count, page_tokens, reuse_prefixes=settings.prefix_cache)
        self._pacer = Pacer(settings.prefill_token_budget, attention_break_even_tokens)
        self._uncommitted: deque[Tick] = deque()
        self._turns = count()
        self._last_commit_s = float("-inf")

    def plan(self, now: float) -> Tick | None:
        self._grow_decoding_jobs(now)
        if self._may_admit(now):
            self._admit(now)
        tick = Tick(now)
        self._fund_decodes(tick)
        self.active_decode_count = len(tick.jobs)
        if len(tick.jobs) < len(self.running):
            self._fund_prefill(tick)
        if not tick.jobs:
            return None
        self.stats.ticks += 1
        self._uncommitted.append(tick)
        return tick

    def commit(self, tick: Tick, outcome: TickOutcome, now: float) -> None:
        self._uncommitted.remove(tick)
        first_target = 0
        for index, (job, segment) in enumerate(zip(tick.jobs, tick.batch.segments, strict=True)):
            is_current = segment.page_ids is job.page_ids
            if index in outcome.failures:
                if is_current:
                    self._end(job, ExecutionError.caused_by(outcome.failures[index]), now)
                continue
            if is_current:
                self._apply(job, segment, outcome.result, first_target, now)
            first_target += len(segment.targets)
        for pages in tick.releases:
            self.cache.pool.release(pages)
        self._account_for_time(tick, now, is_typical=not outcome.was_retried)

    def _grow_decoding_jobs(self, now: float) -> None:
        pool, page_tokens = self.cache.pool, self.cache.page_tokens
        short = [
            job
            for job in self.running.values()
            if len(job.work.token_ids) > len(job.page_ids) * page_tokens
        ]
        for job in sorted(short, key=Job.place):
            while job.page_ids and not pool.free_count and not self._pending_releases():
                self._preempt(max(self.running.values(), key=Job.place), now)
            if job.page_ids and pool.free_count:
                job.page_ids.append(pool.take())

    def _admit(self, now: float) -> None:
        while job := self.queue.first(now):
            if not self._has_room(job):
                # Age moves a job up the queue, but only the class it was submitted in preempts.
                job = self.queue.first_as_submitted()
                if job is None or not self._make_room(job, now):
                    return
            self.cache.allocate(job)
            self._start_running(job, now)
            job.aged_class = self.queue.aged_class(job.priority, job.waited_s)

    def _has_room(self, job: Job) -> bool:
        return len(self.running) < self._settings.max_in_flight and self.cache.fits(job)

    def _make_room(self, job: Job, now: float) -> bool:
        """Preempt as few jobs of lower classes as lets this one in, and none if that can't."""
        lower = [other for other in self.running.values() if other.aged_class < job.priority]
        if not lower:
            return False
        lower.sort(key=Job.place, reverse=True)
        pending = self._pending_releases()
        if not self.cache.fits(job, pending + [victim.page_ids for victim in lower]):
            return False
        for victim in lower:
            has_slot = len(self.running) < self._settings.max_in_flight
            if has_slot and self.cache.fits(job, self._pending_releases()):
                break
            self._preempt(victim, now)
        return self._has_room(job)

    def _preempt(self, job: Job, now: float) -> None:
        job.ever_computed = max(job.ever_computed, job.computed)
        self._stop_running(job)
        self.queue.requeue(job, now)
        self.stats.preemptions += 1

    def _stop_running(self, entry: Job) -> None:
        super()._stop_running(entry)
        if entry.planned > entry.computed and self._uncommitted:
            self._uncommitted[-1].releases.append(entry.page_ids)
        else:
            self.cache.pool.release(entry.page_ids)
        entry.page_ids = []
        entry.planned = entry.computed = 0

    def _pending_releases(self) -> list[list[int]]:
        return [pages for tick in self._uncommitted for pages in tick.releases]

    def _fund_decodes(self, tick: Tick) -> None:
        page_tokens = self.cache.page_tokens
        jobs = [
            job
            for job in self.running.values()
            if job.is_decoding and job.planned < len(job.page_ids) * page_tokens
        ]
        if len(jobs) > (limit := self._settings.decode_limit):
            jobs = sorted(jobs, key=lambda job: job.last_turn)[:limit]
        for job in jobs:
            self._fund(tick, job, 1)
        tick.decode_units = self._pacer.cost(len(jobs), sum([job.planned for job in jobs]))

    def _fund_prefill(self, tick: Tick) -> None:
        running = self.running.values()
        budget = self._pacer.open_budget(
            tick.decode_units, streams_running=any(job.work.completion_tokens for job in running)
        )
        ticks = (*self._uncommitted, tick)
        for job in sorted((job for job in running if job.owed), key=Job.place):
            if job.is_decoding:
                continue
            self.cache.skip_cached(job)
            page_hash = self.cache.next_page_hash(job)
            if any(page_hash in other.pages_filling for other in ticks):
                continue  # another job is computing the same prefix: it is free a tick later
            if token_count := budget.spend(job.planned, job.owed):
                self._fund(tick, job, token_count)
                if page_hash:
                    tick.pages_filling.add(page_hash)
            else:
                tick.passed_over.append(job)
        tick.prefill_units = budget.spent_units

    def _fund(self, tick: Tick, job: Job, token_count: int) -> None:
        job.last_turn = next(self._turns)
        tick.jobs.append(job)
        tick.batch.segments.append(job.take_segment(token_count))

    def _apply(
        self, job: Job, segment: Segment, result: StepResult, first_target: int, now: float
    ) -> None:
        token_ids, logprobs, top_logprobs = result
        if NO_TOKEN in token_ids[first_target : first_target + len(segment.targets)]:
            message = "The model gave no token: its logits were not finite, or all were ruled out."
            self._end(job, ExecutionError(message), now)
            return
        self.cache.advance(job, segment.start_position + len(segment.token_ids))
        for index, target in enumerate(segment.targets, first_target):
            if target == SAMPLE:
                chunk = job.work.add_token(token_ids[index], logprobs[index], top_logprobs[index])
                self.stats.generated_tokens += len(chunk.token_ids)
                self._emit(job, chunk, now)
            else:
                job.work.add_prompt_score(logprobs[index], top_logprobs[index])

    def _account_for_time(self, tick: Tick, now: float, *, is_typical: bool) -> None:
        elapsed_s = now - max(tick.planned_at_s, self._last_commit_s)
        self._last_commit_s = now
        units = tick.decode_units + tick.prefill_units
        self.stats.decode_ms += elapsed_s * 1000 * tick.decode_units / units
        self.stats.prefill_ms += elapsed_s * 1000 * tick.prefill_units / units
        if tick.prefill_units and is_typical:
            self._pacer.observe(units, elapsed_s * 1000)
        # Going unfunded is waiting too, or a flow of urgent prompts could starve an admitted one.
        for job in tick.passed_over:
            if job.page_ids:
                job.waited_s += elapsed_s
                job.aged_class = self.queue.aged_class(job.priority, job.waited_s)

    def _new_entry(self, transcript: TokenTranscript, channel: GenerationChannel) -> Job:
        return Job(transcript.request.priority, self.queue.next_arrival(), transcript, channel)
