"""Packs the texts of pooling requests into ticks, side by side and with no padding.

A request has any number of texts, and one place in the queue. Within a priority class the running
requests take turns, so a query does not wait for a bulk request to end.

A text runs whole, and holds its KV pages for that tick alone. Only where attention is causal and
the last token is pooled can a long one run in chunks, and it then keeps its pages in between.
"""

import logging
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropeway.compute import elementary
from ropeway.compute.batch import SAMPLE, Sampling, Segment
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.errors import ExecutionError
from ropeway.core.pooling import PoolingRequest, PoolingResult
from ropeway.core.priority import PriorityRequest
from ropeway.core.results import TokenChunk, Usage
from ropeway.engine.cache.page_pool import PagePool
from ropeway.engine.output import BaseOutputProcessor
from ropeway.engine.scheduling.base import BaseScheduler, GenerationChannel
from ropeway.engine.scheduling.prefill_budget import PrefillBudget, PrefillPacer
from ropeway.engine.settings import EngineSettings
from ropeway.models.language_model import LanguageModel, Pooler

logger = logging.getLogger(__name__)

Vectors = NDArray[np.float32]

_NO_SAMPLING = Sampling()
_LEAST_LENGTH = 1e-12  # So that a vector of zeros stays one.


class PoolingOutput(BaseOutputProcessor):
    """Collects a request's vectors, cut to its `dimensions` and normalized as the model says."""

    request: PoolingRequest

    def __init__(
        self,
        request_id: str,
        request: PoolingRequest,
        pooler: Pooler,
        system_fingerprint: str | None = None,
    ) -> None:
        super().__init__(request_id, request)
        self.system_fingerprint = system_fingerprint
        self.prompt_length = sum(len(text.token_ids) for text in request.texts)
        self.done_count = 0
        self._vectors = np.empty((len(request.texts), request.dimensions or pooler.width), "f4")
        self._normalizes = pooler.normalizes
        self._finish_reason = "stop"
        self._choices = []  # A cycle would keep an aborted request's memory until a collection.

    def add_vectors(self, vectors: Vectors) -> None:
        vectors = vectors[:, : self._vectors.shape[1]]
        if self._normalizes:
            vectors = vectors / elementary.lengths(vectors).clip(_LEAST_LENGTH)
        self._vectors[self.done_count : self.done_count + len(vectors)] = vectors
        self.done_count += len(vectors)

    def result(self) -> PoolingResult:
        return PoolingResult(
            request_id=self.request_id,
            choices=[self._as_choice(0)],
            usage=Usage(self.prompt_length, 0),
            system_fingerprint=self.system_fingerprint,
            vectors=self._vectors,
        )


@dataclass(eq=False, slots=True)
class PoolingState(PriorityRequest[PoolingOutput]):
    """A pooling request, waiting or running."""

    aged_class: int = 0
    last_turn: int = 0
    computed: int = 0
    """How many tokens of its next text are in the KV cache."""
    page_tables: list[list[int]] = field(default_factory=list)
    """Of its texts in the tick under way, or of the one that is part done."""

    def place(self) -> tuple[int, int]:
        """Sorts the most urgent request first, and among equals the one whose turn is due."""
        return -self.aged_class, self.last_turn


class PoolingTick(NamedTuple):
    """The plan for one forward pass: each request's segments."""

    planned_at_s: float
    segments: dict[PoolingState, list[Segment]]


class PoolingScheduler(BaseScheduler[PoolingState, PoolingOutput]):
    """The scheduler of an embedder or a reranker. It owns no thread or clock.

    Any one text must fit in the pool.
    """

    def __init__(self, settings: EngineSettings, executor: StepExecutor[LanguageModel]) -> None:
        super().__init__(settings, settings.max_in_flight)
        pooler = executor.model.pooler
        self.pages = PagePool(executor.page_count)
        self._runs_chunks = bool(pooler and pooler.is_causal and pooler.pools_last_token)
        self._page_tokens = executor.page_tokens
        self._group_count = len(executor.cache_windows)
        self._short_context_tokens = executor.short_context_tokens or executor.model.max_model_len
        self._pacer = PrefillPacer(
            settings.prefill_token_budget,
            executor.attention_break_even_tokens,
            executor.full_speed_tokens,
        )
        self._turns = count()

    def plan(self, now: float) -> PoolingTick | None:
        if self._may_admit(now):
            self._admit(now)
        # Another model's streams may be waiting for the cores, so ticks are always kept short.
        budget = self._pacer.open_budget(0.0, streams_running=True)
        tick = PoolingTick(now, {})
        for req in sorted(self.running.values(), key=PoolingState.place):
            if segments := self._fund(req, budget, is_first=not tick.segments):
                req.last_turn = next(self._turns)
                tick.segments[req] = segments
        return tick if tick.segments else None

    def commit(self, tick: PoolingTick, outcomes: list[Vectors | Exception], now: float) -> None:
        for (req, segments), outcome in zip(tick.segments.items(), outcomes, strict=True):
            if req.channel.ended:
                continue
            if isinstance(outcome, Exception):
                self._end(req, ExecutionError.caused_by(outcome), now)
            elif not np.isfinite(outcome).all():
                self._end(req, ExecutionError("The model's output was not finite."), now)
            else:
                self._apply(req, segments[-1], outcome, now)
        self._account_for_time(tick, now - tick.planned_at_s)

    def _admit(self, now: float) -> None:
        while req := self.queue.first(now):
            if len(self.running) >= self._settings.max_in_flight:
                # Age moves a request up the queue, but only the class it was submitted in preempts.
                req = self.queue.first_as_submitted()
                victim = max(self.running.values(), key=PoolingState.place)
                if req is None or victim.aged_class >= req.priority:
                    return
                self._requeue(victim, now)
            self._start_running(req, now)
            req.aged_class = self.queue.aged_class(req.priority, req.waited_s)
            req.last_turn = next(self._turns)
            self._end_if_done(req, now)  # It may have no texts.

    def _fund(self, req: PoolingState, budget: PrefillBudget, *, is_first: bool) -> list[Segment]:
        """The segments of as many of a request's next texts as the budget and the pool allow."""
        segments: list[Segment] = []
        texts, start = req.work.request.texts, req.computed
        for index in range(req.work.done_count, len(texts)):
            token_ids, type_ids, unpooled_count = texts[index]
            length = len(token_ids)
            page_count = 0 if start else -(-length // self._page_tokens) * self._group_count
            if page_count > self.pages.free_count:
                break
            end = start + budget.spend(start, length - start)
            if end < length and not self._runs_chunks:
                end = length if is_first and not segments else start
            if end == start:
                break
            if not start:
                req.page_tables.append([self.pages.take() for _ in range(page_count)])
            segments.append(
                Segment(
                    token_ids[start:end],
                    start,
                    req.page_tables[-1],
                    [SAMPLE] * (end - unpooled_count),
                    _NO_SAMPLING,
                    is_long=length > self._short_context_tokens,
                    type_ids=type_ids,
                )
            )
            if end < length:
                break
            start = 0
        return segments

    def _apply(self, req: PoolingState, last: Segment, vectors: Vectors, now: float) -> None:
        req.work.add_vectors(vectors)
        self._release_pages(req, len(vectors))
        req.computed = 0 if last.targets else last.start_position + len(last.token_ids)
        self._end_if_done(req, now)

    def _end_if_done(self, req: PoolingState, now: float) -> None:
        if req.work.done_count == len(req.work.request.texts):
            self._emit(req, TokenChunk(finish_reason="stop"), now)

    def _account_for_time(self, tick: PoolingTick, elapsed_s: float) -> None:
        self.stats.ticks += 1
        self.stats.prefill_ms += elapsed_s * 1000
        units = sum(
            self._pacer.chunk_cost(segment.start_position, len(segment.token_ids))
            for segments in tick.segments.values()
            for segment in segments
        )
        self._pacer.observe(0.0, units, elapsed_s * 1000)
        # Going unfunded is waiting too, or a flow of urgent requests could starve an admitted one.
        for req in self.running.values():
            if req not in tick.segments:
                req.waited_s += elapsed_s
                req.aged_class = self.queue.aged_class(req.priority, req.waited_s)

    def _release_pages(self, req: PoolingState, text_count: int) -> None:
        for table in req.page_tables[:text_count]:
            self.pages.release(table)
        del req.page_tables[:text_count]

    def _stop_running(self, entry: PoolingState) -> None:
        super()._stop_running(entry)
        self._release_pages(entry, len(entry.page_tables))
        entry.computed = 0

    def _new_entry(self, output: PoolingOutput, channel: GenerationChannel) -> PoolingState:
        return PoolingState(output.request.priority, self.queue.next_arrival(), output, channel)


def run_tick(executor: StepExecutor[LanguageModel], tick: PoolingTick) -> list[Vectors | Exception]:
    """Each request's vectors. After a failure each runs alone, which shows whose it was."""
    groups = list(tick.segments.values())
    with executor.turn(max(req.priority for req in tick.segments)):
        try:
            vectors = executor.pool([segment for group in groups for segment in group])
        except Exception:
            logger.exception("A step failed; retrying its %d requests singly", len(groups))
            return [_run_alone(executor, group) for group in groups]
    ends = np.cumsum([sum(bool(segment.targets) for segment in group) for group in groups])
    return [*np.split(vectors, ends[:-1])]


def _run_alone(
    executor: StepExecutor[LanguageModel], segments: list[Segment]
) -> Vectors | Exception:
    try:
        return executor.pool(segments)
    except Exception as error:
        return error
