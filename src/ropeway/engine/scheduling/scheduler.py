"""Continuous batching: decides which tokens of which requests each tick computes.

A tick gives decoding requests their next page, admits, then funds decodes and, up to a budget,
prefill. It also grants room for drafts: guessed or forced tokens, which count only if sampled.

Each tick is committed before the next is planned, and only `plan` and `commit` hand out pages. So
a request that is aborted while its batch runs frees its pages at once, and its result is ignored.
Running ahead is left to the executor, which `Batch.continues` tells when that is likely to pay.

Recurrent state moves only forward. So after a failed batch, a request that has it starts again from
a snapshot.

Some tokens' embeddings come from an encoder, which gets what is left of a tick's prefill.

Under LongRoPE a text that outgrows the short context is computed again, with the long factors.
"""

import sys
from collections import defaultdict
from itertools import count
from typing import Any

from ropeway.compute.batch import NO_TOKEN, StepResult
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.errors import ExecutionError, RopewayError
from ropeway.core.results import GenerationResult
from ropeway.engine.cache.kv_cache import KVCache
from ropeway.engine.cache.transfers import Allocation, Transfers
from ropeway.engine.output import OutputProcessor
from ropeway.engine.request_state import RequestState
from ropeway.engine.scheduling.base import BaseScheduler, GenerationChannel
from ropeway.engine.scheduling.prefill_budget import PrefillBudget, PrefillPacer
from ropeway.engine.scheduling.tick import Tick, TickOutcome
from ropeway.engine.settings import EngineSettings
from ropeway.engine.speculation.draft import Draft, DraftHistory

_MAX_DRAFT_TOKENS = 16
_DRAFT_TOKENS_PER_TICK = 32  # shared out, so that drafts add little to any pause
_LEAST_DRAFT_TOKENS = 2
# A full pool soon reuses a preempted request's pages, and it is computed again. Room for whole
# answers would cost more: most requests stop far short of their `max_tokens`.
_ROOM_TO_GROW_TOKENS = 64


class StepScheduler(BaseScheduler[RequestState, OutputProcessor]):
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
        self._speculates = speculates
        self._runs_ahead = executor.runs_ahead and not cache.slots
        self._short_context_tokens = executor.short_context_tokens or sys.maxsize
        self._pacer = PrefillPacer(
            settings.prefill_token_budget,
            executor.attention_break_even_tokens,
            executor.full_speed_tokens,
            executor.expert_sparsity,
        )
        self._draft_histories = defaultdict[int, DraftHistory](DraftHistory)
        """Of running requests, by arrival number."""
        self._turns = count()

    def plan(self, now: float) -> Tick | None:
        cache = self.cache
        cache.retention.expire(now)
        if cache.loads:
            cache.finish_loads()
        self._grow_decoding_requests(now)
        if self._may_admit(now):
            self._admit(now)
        tick = Tick(now)
        self._fund_decodes(tick)
        self.active_decode_count = len(tick.reqs)
        if len(tick.reqs) < len(self.running):
            self._fund_prefill(tick)
        if cache.transfers:
            tick.transfers, cache.transfers = cache.transfers, Transfers()
        if tick.reqs:
            self._grant_drafts(tick)
            tick.batch.continues = self._runs_ahead and self._make_way_to_continue(tick)
        elif not (tick.transfers or tick.encoding):
            return None
        return tick

    def commit(self, tick: Tick, outcome: TickOutcome, now: float) -> None:
        first_target = 0
        for index, (req, segment) in enumerate(zip(tick.reqs, tick.batch.segments, strict=True)):
            if index in outcome.failures:
                if req.is_running:
                    self._take_failure(req, tick.known_end(index), outcome.failures[index], now)
                continue
            if req.is_running:
                self._apply(tick, index, outcome.result, first_target, now)
            first_target += len(segment.targets)
        if tick.encoding and (req := tick.encoding[0]).is_running:
            if outcome.encoding_failure:
                self._end(req, ExecutionError.caused_by(outcome.encoding_failure), now)
            elif outcome.encoded_end:
                self.cache.advance(req, outcome.encoded_end)
        if tick.reqs or tick.encoding:
            self.stats.ticks += 1
            is_odd = outcome.was_retried or tick.was_cut or tick.encoding
            self._account_for_time(tick, now, is_typical=not is_odd)

    def _take_failure(self, req: RequestState, end: int, error: Exception, now: float) -> None:
        """The runner has tried the segment again alone, unless that needs state that is lost."""
        if self.cache.slots and req.computed >= req.retry_until:
            req.retry_until = end
            self._preempt(req, now)
        else:
            self._end(req, ExecutionError.caused_by(error), now)

    def _grow_decoding_requests(self, now: float) -> None:
        cache = self.cache
        short = [req for req in self.running.values() if len(req.work.token_ids) > req.capacity]
        for req in sorted(short, key=RequestState.place):
            while req.is_running and not cache.can_grow and not cache.pending_releases():
                self._preempt(max(self.running.values(), key=RequestState.place), now)
            if req.is_running and cache.can_grow:
                cache.grow(req)

    def _admit(self, now: float) -> None:
        while req := self.queue.first(now):
            if not (self._has_place and self._leaves_room_to_grow(req)):
                # Age moves a request up the queue, but only the class it was submitted in preempts.
                req = self.queue.first_as_submitted()
                if req is None or not self._make_room(req, now):
                    return
            self.cache.allocate(req, self.running.values())
            self._start_running(req, now)
            req.is_running, req.has_preempted = True, False
            req.aged_class = self.queue.aged_class(req.priority, req.waited_s)

    @property
    def _has_place(self) -> bool:
        return len(self.running) < self._settings.max_in_flight

    def _leaves_room_to_grow(self, req: RequestState) -> bool:
        reqs = [*self.running.values(), req] if self.running else []
        growth = sum([self.cache.pages_to_grow(each, _ROOM_TO_GROW_TOKENS) for each in reqs])
        return self.cache.fits(req, spared_pages=growth)

    def _make_room(self, req: RequestState, now: float) -> bool:
        """Preempt as few requests of lower classes as lets this one in, and none if that can't."""
        lower = [other for other in self.running.values() if other.aged_class < req.priority]
        if not (lower or req.has_preempted):
            return False
        lower.sort(key=RequestState.place, reverse=True)
        held = [Allocation(each.page_ids, each.slot) for each in lower]
        if not self.cache.fits(req, self.cache.pending_releases() + held):
            return False
        for victim in lower:
            if self._has_place and self.cache.fits(req, self.cache.pending_releases()):
                break
            self._preempt(victim, now)
            req.has_preempted = True
        return self._has_place and self.cache.fits(req)

    def _preempt(self, req: RequestState, now: float) -> None:
        self.cache.keep_for_return(req)
        self._requeue(req, now)

    def _requeue(self, entry: RequestState, now: float) -> None:
        entry.ever_computed = max(entry.ever_computed, entry.computed)
        super()._requeue(entry, now)

    def _start_over_as_long(self, req: RequestState, now: float) -> None:
        """Its pages, and any guesses checked past this token, were made with the short factors."""
        self._requeue(req, now)
        req.is_long, req.page_hashes = True, []

    def _stop_running(self, entry: RequestState) -> None:
        super()._stop_running(entry)
        entry.is_running = False
        if history := self._draft_histories.pop(entry.arrival, None):
            history.is_over = True
        if entry.work.inserts:
            entry.work.inserts.release()
        self.cache.free(entry)

    def _end(
        self, entry: RequestState, outcome: GenerationResult | RopewayError, now: float
    ) -> None:
        for req in self._open[entry.channel]:
            self.cache.stop_keeping(req)
        super()._end(entry, outcome, now)
        self.cache.forget_private_pages(entry)

    def _fund_decodes(self, tick: Tick) -> None:
        running = self.running.values()
        reqs = [req for req in running if req.is_decoding and req.computed < req.capacity]
        reqs = [req for req in reqs if not (req.masks and req.awaits_masks)]
        if len(reqs) > (limit := self._settings.decode_limit):
            reqs = sorted(reqs, key=lambda req: req.last_turn)[:limit]
        for req in reqs:
            self._fund(tick, req, 1)
        tick.decode_units = self._pacer.cost(len(reqs), sum([req.computed + 1 for req in reqs]))

    def _fund_prefill(self, tick: Tick) -> None:
        running = self.running.values()
        waiting = sorted((req for req in running if not req.is_decoding), key=RequestState.place)
        budget = self._pacer.open_budget(
            tick.decode_units,
            streams_running=any(req.work.completion_tokens for req in running),
            waiting_units=sum([self._prompt_cost(req) for req in waiting]),
        )
        slots = self.cache.slots
        pages_filling: set[bytes] = set()
        for req in waiting:
            if req.is_loading or req.awaits_masks or req.awaits_inputs:
                continue
            self.cache.skip_cached(req)
            page_hash = self.cache.next_page_hash(req)
            if page_hash in pages_filling:
                continue  # another request is computing the same prefix: it is free a tick later
            if not self._fund_chunk(tick, req, budget):
                tick.passed_over.append(req)
                continue
            if page_hash:
                pages_filling.add(page_hash)
            if slots and slots.pool.free_count:  # its earlier pages are no use until a snapshot
                pages_filling.update(req.page_hashes)
        tick.prefill_units = budget.spent_units

    def _fund_chunk(self, tick: Tick, req: RequestState, budget: PrefillBudget) -> bool:
        slots, inserts, start = self.cache.slots, req.work.inserts, req.computed
        if inserts and inserts.needs_encoder(start):
            if duration_ms := budget.spend_rest():
                tick.encoding = req, duration_ms / 1000
            return duration_ms > 0
        wanted = slots.tokens_to_checkpoint(req) if slots else req.owed
        if count := budget.spend(start, inserts.ready_count(start, wanted) if inserts else wanted):
            count = slots.aligned(req, count) if slots else count
            self._fund(tick, req, inserts.whole_count(start, count) if inserts else count)
        return count > 0

    def _prompt_cost(self, req: RequestState) -> float:
        """The cost of all that the cache did not give it, so that it keeps its pace to the end."""
        start = min(req.work.cached_tokens, req.computed)
        return self._pacer.chunk_cost(start, len(req.work.token_ids) - start)

    def _fund(self, tick: Tick, req: RequestState, token_count: int) -> None:
        req.last_turn = next(self._turns)
        if req.computed < req.retry_until:
            tick.runs_singly = True
        tick.reqs.append(req)
        tick.batch.segments.append(req.next_segment(token_count))

    def _grant_drafts(self, tick: Tick) -> None:
        """A tick that holds prefill has no rows to spare for guesses."""
        reqs = tick.reqs
        guesses = (
            self._speculates
            and not tick.prefill_units
            and sum([req.work.request.speculative for req in reqs]) <= self.speculative_limit
        )
        share = max(_DRAFT_TOKENS_PER_TICK // len(reqs), _LEAST_DRAFT_TOKENS)
        for index, req in enumerate(reqs):
            if tick.batch.segments[index].masks:
                continue  # Its thought is being closed, which any grammar allows.
            history = None
            if guesses and req.work.request.speculative:
                history = self._draft_histories[req.arrival]
            if history or (req.work.grammar and tick.samples(index)):
                wanted = min(share, _MAX_DRAFT_TOKENS, req.work.free_token_count - 1)
                room = self.cache.room_ahead(req, wanted, spared_pages=len(self.running))
                tick.drafts[index] = Draft(room, history)

    def _make_way_to_continue(self, tick: Tick) -> bool:
        """If the next tick will most likely decode these same requests, give them its pages now."""
        reqs = tick.reqs
        if tick.drafts or len(reqs) != len(self.running) or len(reqs) > self._settings.decode_limit:
            return False
        if not all(map(tick.samples, range(len(reqs)))):
            return False
        if any(segment.masks for segment in tick.batch.segments):
            return False
        going_on = [req for req in reqs if req.work.tokens_left > 1]
        if not going_on or (self.queue and len(going_on) < self._settings.max_in_flight):
            return False
        return all(self.cache.room_ahead(req, 1, spared_pages=len(reqs)) for req in going_on)

    def _apply(self, tick: Tick, index: int, result: StepResult, row: int, now: float) -> None:
        """Commit one segment, whose targets start at `row` of the result."""
        req, segment, draft = tick.reqs[index], tick.batch.segments[index], tick.drafts.get(index)
        drafted = draft.token_ids if draft else ()
        samples = tick.samples(index)
        for _ in range(len(segment.targets) - len(drafted) - samples):
            if result.token_ids[row] == NO_TOKEN:
                self._fail_for_want_of_a_token(req, now)
                return
            req.work.add_prompt_score(result.logprobs[row], result.top_logprobs[row])
            row += 1
        end = tick.known_end(index)
        if not samples:
            self.cache.advance(req, end)
            return
        if req.work.request.n > 1 and not (req.work.completion_tokens or req.work.sampling.choice):
            self._fork(req, now)
        self._add_token(req, end, result, row, now)
        accepted = 0
        for token_id in drafted:
            if not req.is_running or token_id != result.token_ids[row + accepted]:
                break
            accepted += 1
            self._add_token(req, end + accepted, result, row + accepted, now)
        if draft and draft.chances:
            self.stats.drafted_tokens += len(drafted)
            self.stats.accepted_tokens += accepted

    def _add_token(
        self, req: RequestState, computed: int, result: StepResult, row: int, now: float
    ) -> None:
        token_id = result.token_ids[row]
        if token_id == NO_TOKEN:
            self._fail_for_want_of_a_token(req, now)
            return
        self.cache.advance(req, computed)
        chunk = req.work.add_token(token_id, result.logprobs[row], result.top_logprobs[row])
        self.stats.generated_tokens += len(chunk.token_ids)
        self._emit(req, chunk, now)
        if computed == self._short_context_tokens and req.is_running:
            self._start_over_as_long(req, now)

    def _fail_for_want_of_a_token(self, req: RequestState, now: float) -> None:
        message = "The model gave no token: its logits were not finite, or all were ruled out."
        if req.work.grammar and req.work.grammar.error:
            message = f"The constraint could not be followed: {req.work.grammar.error}"
        self._end(req, ExecutionError(message), now)

    def _fork(self, first: RequestState, now: float) -> None:
        """Queue the other choices as if they had been preempted with the prompt just computed."""
        forks = [first.fork(index) for index in range(1, first.work.request.n)]
        self._open[first.channel] += forks
        self.queue.requeue(forks, now, first.work.request.caller)

    def _account_for_time(self, tick: Tick, now: float, *, is_typical: bool) -> None:
        elapsed_s = now - tick.planned_at_s
        tick.decode_units += sum([len(draft.token_ids) for draft in tick.drafts.values()])
        units = tick.decode_units + tick.prefill_units
        self.stats.decode_ms += elapsed_s * 1000 * tick.decode_units / units
        self.stats.prefill_ms += elapsed_s * 1000 * tick.prefill_units / units
        if is_typical:
            self._pacer.observe(tick.decode_units, tick.prefill_units, elapsed_s * 1000)
        # Going unfunded is waiting too, or a flow of urgent prompts could starve an admitted one.
        for req in tick.passed_over:
            if req.is_running:
                req.waited_s += elapsed_s
                req.aged_class = self.queue.aged_class(req.priority, req.waited_s)

    def _new_entry(self, output: OutputProcessor, channel: GenerationChannel) -> RequestState:
        request = output.request
        req = RequestState(request.priority, self.queue.next_arrival(request.n), output, channel)
        req.is_long = len(output.token_ids) > self._short_context_tokens
        return req
