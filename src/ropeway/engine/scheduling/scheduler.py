"""Continuous batching: decides which tokens of which requests each tick computes.

A tick gives decoding jobs their next page, admits, then funds decodes and, up to a budget, prefill.
It also grants room for drafts: tokens, guessed or forced, that count only if they are then sampled.

Each tick is committed before the next is planned, and only `plan` and `commit` hand out pages. So
a request that is aborted while its batch runs frees its pages at once, and its result is ignored.
Running ahead is left to the executor, which `Batch.continues` tells when that is likely to pay.

Recurrent state moves only forward. So a request that has it gets no guesses, and after a failed
batch starts again from a snapshot.

Under LongRoPE a text that outgrows the short context is computed again, with the long factors.
"""

import sys
from collections import defaultdict
from itertools import count
from typing import Any

from ropeway.compute.batch import NO_TOKEN, SAMPLE, Segment, StepResult
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.errors import ExecutionError, RopewayError
from ropeway.core.results import GenerationResult
from ropeway.engine.cache.kv_cache import KVCache
from ropeway.engine.cache.transfers import Holding, Transfers
from ropeway.engine.job import Job
from ropeway.engine.output import TokenTranscript
from ropeway.engine.scheduling.base import GenerationChannel, Intake
from ropeway.engine.scheduling.pacing import Pacer
from ropeway.engine.scheduling.tick import Tick, TickOutcome
from ropeway.engine.settings import EngineSettings
from ropeway.engine.speculation.draft import Draft, DraftHistory

_MAX_DRAFT_TOKENS = 16
_DRAFT_TOKENS_PER_TICK = 32  # shared out, so that drafts add little to any pause
_LEAST_DRAFT_TOKENS = 2
# A full pool soon reuses a preempted job's pages, and the job is computed again. Room for whole
# answers would cost more: most requests stop far short of their `max_tokens`.
_ROOM_TO_GROW_TOKENS = 64


class StepScheduler(Intake[Job, TokenTranscript]):
    """The continuous-batching scheduler. It owns no thread or clock, and never steps `executor`.

    Each choice's whole text must fit in the pool.
    """

    def __init__(
        self,
        settings: EngineSettings,
        cache: KVCache,
        executor: StepExecutor[Any],
        *,
        speculates: bool = False,
    ) -> None:
        super().__init__(settings, settings.max_in_flight)
        self.cache = cache
        self.speculative_limit = settings.speculative_limit
        self._speculates = speculates and not cache.slots
        self._runs_ahead = executor.runs_ahead and not cache.slots
        self._short_context_tokens = executor.short_context_tokens or sys.maxsize
        self._pacer = Pacer(
            settings.prefill_token_budget,
            executor.attention_break_even_tokens,
            executor.full_speed_tokens,
        )
        self._draft_histories = defaultdict[int, DraftHistory](DraftHistory)
        """Of running requests, by arrival number."""
        self._turns = count()

    def plan(self, now: float) -> Tick | None:
        cache = self.cache
        cache.retention.expire(now)
        if cache.loads:
            cache.finish_loads()
        self._grow_decoding_jobs(now)
        if self._may_admit(now):
            self._admit(now)
        tick = Tick(now)
        self._fund_decodes(tick)
        self.active_decode_count = len(tick.jobs)
        if len(tick.jobs) < len(self.running):
            self._fund_prefill(tick)
        if cache.transfers:
            tick.transfers, cache.transfers = cache.transfers, Transfers()
        if tick.jobs:
            self._grant_drafts(tick)
            tick.batch.continues = self._runs_ahead and self._make_way_to_continue(tick)
        elif not tick.transfers:
            return None
        return tick

    def commit(self, tick: Tick, outcome: TickOutcome, now: float) -> None:
        first_target = 0
        for index, (job, segment) in enumerate(zip(tick.jobs, tick.batch.segments, strict=True)):
            draft = tick.drafts.get(index)
            if index in outcome.failures:
                if job.is_running:
                    self._take_failure(job, _end_of(segment, draft), outcome.failures[index], now)
                continue
            if job.is_running:
                self._apply(job, segment, draft, outcome.result, first_target, now)
            first_target += len(segment.targets)
        if tick.jobs:
            self.stats.ticks += 1
            self._account_for_time(tick, now, is_typical=not (outcome.was_retried or tick.was_cut))

    def _take_failure(self, job: Job, end: int, error: Exception, now: float) -> None:
        """The runner has tried the segment again alone, unless that needs state that is lost."""
        if self.cache.slots and job.computed >= job.retry_until:
            job.retry_until = end
            self._preempt(job, now)
        else:
            self._end(job, ExecutionError.caused_by(error), now)

    def _grow_decoding_jobs(self, now: float) -> None:
        cache = self.cache
        short = [job for job in self.running.values() if len(job.work.token_ids) > job.capacity]
        for job in sorted(short, key=Job.place):
            while job.is_running and not cache.can_grow and not cache.pending_releases():
                self._preempt(max(self.running.values(), key=Job.place), now)
            if job.is_running and cache.can_grow:
                cache.grow(job)

    def _admit(self, now: float) -> None:
        while job := self.queue.first(now):
            if not (self._has_place and self._leaves_room_to_grow(job)):
                # Age moves a job up the queue, but only the class it was submitted in preempts.
                job = self.queue.first_as_submitted()
                if job is None or not self._make_room(job, now):
                    return
            self.cache.allocate(job, self.running.values())
            self._start_running(job, now)
            job.is_running, job.has_preempted = True, False
            job.aged_class = self.queue.aged_class(job.priority, job.waited_s)

    @property
    def _has_place(self) -> bool:
        return len(self.running) < self._settings.max_in_flight

    def _leaves_room_to_grow(self, job: Job) -> bool:
        jobs = [*self.running.values(), job] if self.running else []
        growth = sum([self.cache.pages_to_grow(each, _ROOM_TO_GROW_TOKENS) for each in jobs])
        return self.cache.fits(job, spared_pages=growth)

    def _make_room(self, job: Job, now: float) -> bool:
        """Preempt as few jobs of lower classes as lets this one in, and none if that can't."""
        lower = [other for other in self.running.values() if other.aged_class < job.priority]
        if not (lower or job.has_preempted):
            return False
        lower.sort(key=Job.place, reverse=True)
        held = [Holding(each.page_ids, each.slot) for each in lower]
        if not self.cache.fits(job, self.cache.pending_releases() + held):
            return False
        for victim in lower:
            if self._has_place and self.cache.fits(job, self.cache.pending_releases()):
                break
            self._preempt(victim, now)
            job.has_preempted = True
        return self._has_place and self.cache.fits(job)

    def _preempt(self, job: Job, now: float) -> None:
        self.cache.keep_for_return(job)
        self._requeue(job, now)

    def _requeue(self, job: Job, now: float) -> None:
        job.ever_computed = max(job.ever_computed, job.computed)
        self._stop_running(job)
        self.queue.requeue([job], now, job.work.request.caller)
        self.stats.preemptions += 1
        self.activity.preempted(job, now)

    def _start_over_as_long(self, job: Job, now: float) -> None:
        """Its pages, and any guesses checked past this token, were made with the short factors."""
        self._requeue(job, now)
        job.is_long, job.page_hashes = True, []

    def _stop_running(self, entry: Job) -> None:
        super()._stop_running(entry)
        entry.is_running = False
        if history := self._draft_histories.pop(entry.arrival, None):
            history.is_over = True
        self.cache.free(entry)

    def _end(self, entry: Job, outcome: GenerationResult | RopewayError, now: float) -> None:
        for job in self._open[entry.channel]:
            self.cache.stop_keeping(job)
        super()._end(entry, outcome, now)
        self.cache.forget_private_pages(entry)

    def _fund_decodes(self, tick: Tick) -> None:
        running = self.running.values()
        jobs = [job for job in running if job.is_decoding and job.computed < job.capacity]
        jobs = [job for job in jobs if not (job.masks and job.awaits_masks)]
        if len(jobs) > (limit := self._settings.decode_limit):
            jobs = sorted(jobs, key=lambda job: job.last_turn)[:limit]
        for job in jobs:
            self._fund(tick, job, 1)
        tick.decode_units = self._pacer.cost(len(jobs), sum([job.computed + 1 for job in jobs]))

    def _fund_prefill(self, tick: Tick) -> None:
        running = self.running.values()
        budget = self._pacer.open_budget(
            tick.decode_units, streams_running=any(job.work.completion_tokens for job in running)
        )
        slots = self.cache.slots
        pages_filling: set[bytes] = set()
        for job in sorted((job for job in running if not job.is_decoding), key=Job.place):
            if job.is_loading or job.awaits_masks:
                continue
            self.cache.skip_cached(job)
            page_hash = self.cache.next_page_hash(job)
            if page_hash in pages_filling:
                continue  # another job is computing the same prefix: it is free a tick later
            wanted = slots.tokens_to_checkpoint(job) if slots else job.owed
            if not (token_count := budget.spend(job.computed, wanted)):
                tick.passed_over.append(job)
                continue
            self._fund(tick, job, slots.aligned(job, token_count) if slots else token_count)
            if page_hash:
                pages_filling.add(page_hash)
            if slots and slots.pool.free_count:  # its earlier pages are no use until a snapshot
                pages_filling.update(job.page_hashes)
        tick.prefill_units = budget.spent_units

    def _fund(self, tick: Tick, job: Job, token_count: int) -> None:
        job.last_turn = next(self._turns)
        if job.computed < job.retry_until:
            tick.runs_singly = True
        tick.jobs.append(job)
        tick.batch.segments.append(job.next_segment(token_count))

    def _grant_drafts(self, tick: Tick) -> None:
        """A tick that holds prefill has no rows to spare for guesses."""
        jobs = tick.jobs
        guesses = (
            self._speculates
            and not tick.prefill_units
            and sum([job.work.request.speculative for job in jobs]) <= self.speculative_limit
        )
        share = max(_DRAFT_TOKENS_PER_TICK // len(jobs), _LEAST_DRAFT_TOKENS)
        for index, job in enumerate(jobs):
            history = None
            if guesses and job.work.request.speculative:
                history = self._draft_histories[job.arrival]
            if history or (job.work.grammar and _samples(tick.batch.segments[index])):
                wanted = min(share, _MAX_DRAFT_TOKENS, job.work.tokens_left - 1)
                room = self.cache.room_ahead(job, wanted, spared_pages=len(self.running))
                tick.drafts[index] = Draft(room, history)

    def _make_way_to_continue(self, tick: Tick) -> bool:
        """If the next tick will most likely decode these same jobs, give them its pages now."""
        jobs = tick.jobs
        if tick.drafts or len(jobs) != len(self.running) or len(jobs) > self._settings.decode_limit:
            return False
        if not all(map(_samples, tick.batch.segments)):
            return False
        going_on = [job for job in jobs if job.work.tokens_left > 1]
        if not going_on or (self.queue and len(going_on) < self._settings.max_in_flight):
            return False
        return all(self.cache.room_ahead(job, 1, spared_pages=len(jobs)) for job in going_on)

    def _apply(
        self,
        job: Job,
        segment: Segment,
        draft: Draft | None,
        result: StepResult,
        row: int,
        now: float,
    ) -> None:
        """`row` is where the segment's targets start in the result."""
        drafted = draft.token_ids if draft else ()
        samples = _samples(segment)
        for _ in range(len(segment.targets) - len(drafted) - samples):
            if result.token_ids[row] == NO_TOKEN:
                self._fail_for_want_of_a_token(job, now)
                return
            job.work.add_prompt_score(result.logprobs[row], result.top_logprobs[row])
            row += 1
        end = _end_of(segment, draft)
        if not samples:
            self.cache.advance(job, end)
            return
        if job.work.request.n > 1 and not (job.work.completion_tokens or job.work.sampling.choice):
            self._fork(job, now)
        self._add_token(job, end, result, row, now)
        accepted = 0
        for token_id in drafted:
            if not job.is_running or token_id != result.token_ids[row + accepted]:
                break
            accepted += 1
            self._add_token(job, end + accepted, result, row + accepted, now)
        if draft and draft.chances:
            self.stats.drafted_tokens += len(drafted)
            self.stats.accepted_tokens += accepted

    def _add_token(self, job: Job, computed: int, result: StepResult, row: int, now: float) -> None:
        token_id = result.token_ids[row]
        if token_id == NO_TOKEN:
            self._fail_for_want_of_a_token(job, now)
            return
        self.cache.advance(job, computed)
        chunk = job.work.add_token(token_id, result.logprobs[row], result.top_logprobs[row])
        self.stats.generated_tokens += len(chunk.token_ids)
        self._emit(job, chunk, now)
        if computed == self._short_context_tokens and job.is_running:
            self._start_over_as_long(job, now)

    def _fail_for_want_of_a_token(self, job: Job, now: float) -> None:
        message = "The model gave no token: its logits were not finite, or all were ruled out."
        if job.work.grammar and job.work.grammar.error:
            message = f"The constraint could not be followed: {job.work.grammar.error}"
        self._end(job, ExecutionError(message), now)

    def _fork(self, first: Job, now: float) -> None:
        """Queue the other choices as if they had been preempted with the prompt just computed."""
        forks = []
        for index in range(1, first.work.request.n):
            job = Job(first.priority, first.arrival + index, first.work.fork(), first.channel)
            job.waited_s, job.ever_computed = first.waited_s, first.work.prompt_length
            job.page_hashes, job.is_long = first.page_hashes.copy(), first.is_long
            forks.append(job)
        self._open[first.channel] += forks
        self.queue.requeue(forks, now, first.work.request.caller)

    def _account_for_time(self, tick: Tick, now: float, *, is_typical: bool) -> None:
        elapsed_s = now - tick.planned_at_s
        tick.decode_units += sum([len(draft.token_ids) for draft in tick.drafts.values()])
        units = tick.decode_units + tick.prefill_units
        self.stats.decode_ms += elapsed_s * 1000 * tick.decode_units / units
        self.stats.prefill_ms += elapsed_s * 1000 * tick.prefill_units / units
        if tick.prefill_units and is_typical:
            self._pacer.observe(units, elapsed_s * 1000)
        # Going unfunded is waiting too, or a flow of urgent prompts could starve an admitted one.
        for job in tick.passed_over:
            if job.is_running:
                job.waited_s += elapsed_s
                job.aged_class = self.queue.aged_class(job.priority, job.waited_s)

    def _new_entry(self, transcript: TokenTranscript, channel: GenerationChannel) -> Job:
        request = transcript.request
        job = Job(request.priority, self.queue.next_arrival(request.n), transcript, channel)
        job.is_long = len(transcript.token_ids) > self._short_context_tokens
        return job


def _samples(segment: Segment) -> bool:
    return SAMPLE in segment.targets[-1:]


def _end_of(segment: Segment, draft: Draft | None) -> int:
    """The position after the segment's last known token."""
    return segment.start_position + len(segment.token_ids) - (len(draft.token_ids) if draft else 0)
