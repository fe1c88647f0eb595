"""Runs a planned tick, outside the scheduler's lock: drafts, masks, and then the model."""

import logging
import time
from collections.abc import Callable
from typing import Any

from ropeway.compute.batch import SAMPLE, Batch, Segment, StepResult
from ropeway.compute.step_executor import StepExecutor
from ropeway.generation.job import Job
from ropeway.generation.speculation.draft import Draft
from ropeway.generation.speculation.draft_model import DraftModel
from ropeway.generation.speculation.speculator import Speculator
from ropeway.generation.tick import Tick, TickOutcome

logger = logging.getLogger(__name__)


class TickRunner:
    """It reads jobs' tokens without the lock, which is safe since only `commit` changes them."""

    def __init__(
        self,
        executor: StepExecutor[Any],
        draft_executor: StepExecutor[Any] | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._executor = executor
        self._clock = clock
        model = DraftModel(draft_executor, executor) if draft_executor else None
        self._speculator = Speculator(model, clock)

    def run(self, tick: Tick) -> TickOutcome:
        row_count = len(tick.jobs) + (self._add_drafts(tick) if tick.drafts else 0)
        started_s = self._clock()
        try:
            result = self._executor.step(tick.batch)
        except Exception:
            logger.exception("A step failed; retrying its %d requests singly", len(tick.jobs))
            self._speculator.pass_over_tick()
            return self._run_singly(tick)
        if tick.prefill_units:
            self._speculator.pass_over_tick()
        else:
            self._speculator.observe(len(tick.jobs), row_count, self._clock() - started_s)
        return TickOutcome(result, {})

    def _add_drafts(self, tick: Tick) -> int:
        """Lengthen the segments, and return by how many rows."""
        segments = tick.batch.segments
        openings = []
        forced_count = 0
        for index, draft in tick.drafts.items():
            job = tick.jobs[index]
            if job.work.grammar:
                draft.token_ids = job.work.grammar.advance(job.work.token_ids)[: draft.room]
                forced_count += len(draft.token_ids)
            if draft.history and draft.room and not draft.token_ids:
                openings.append((job, segments[index].page_ids, draft))
        if openings:
            self._speculator.fill(openings, len(segments), len(segments) + forced_count)
        added_count = 0
        for index, draft in tick.drafts.items():
            job = tick.jobs[index]
            if draft.token_ids or job.work.grammar:
                segments[index] = _lengthened(segments[index], job, draft)
                added_count += len(draft.token_ids)
        return added_count

    def _run_singly(self, tick: Tick) -> TickOutcome:
        """No segment reads what another of its batch writes, so each can run without the rest."""
        outcome = TickOutcome(StepResult([], [], []), {}, was_retried=True)
        for index, segment in enumerate(tick.batch.segments):
            try:
                alone = self._executor.step(Batch([segment]))
            except Exception as error:
                outcome.failures[index] = error
            else:
                outcome.result.token_ids.extend(alone.token_ids)
                outcome.result.logprobs.extend(alone.logprobs)
                outcome.result.top_logprobs.extend(alone.top_logprobs)
        return outcome


def _lengthened(segment: Segment, job: Job, draft: Draft) -> Segment:
    """The segment with a row for each drafted token that its grammar, if it has one, allows."""
    if job.work.grammar:
        masks = job.work.grammar.masks_along(draft.token_ids)
        draft.token_ids = draft.token_ids[: len(masks) - 1]
        segment = segment._replace(masks=[None] * (len(segment.targets) - 1) + [*masks])
    return segment._replace(
        token_ids=[*segment.token_ids, *draft.token_ids],
        targets=[*segment.targets, *[SAMPLE] * len(draft.token_ids)],
        history=segment.history and [*segment.history, *draft.token_ids],
    )
