"""Runs a planned tick, outside the scheduler's lock: drafts, masks, and then the model."""

import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ropeway.compute.batch import SAMPLE, Batch, Segment, StepResult
from ropeway.compute.step_executor import StepExecutor
from ropeway.generation.disk_tier import DiskTier
from ropeway.generation.job import Job
from ropeway.generation.speculation.draft import Draft
from ropeway.generation.speculation.draft_model import DraftModel
from ropeway.generation.speculation.speculator import Speculator
from ropeway.generation.tick import Tick, TickOutcome
from ropeway.generation.transfers import Transfers

logger = logging.getLogger(__name__)


class TickRunner:
    """It reads jobs' tokens without the lock, which is safe since only `commit` changes them."""

    def __init__(
        self,
        executor: StepExecutor[Any],
        draft_executor: StepExecutor[Any] | None = None,
        disk: DiskTier | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._executor = executor
        self._disk = disk
        self._clock = clock
        self._has_state = executor.state_slot_count > 0
        self._may_have_run_ahead = False
        model = DraftModel(draft_executor, executor) if draft_executor else None
        self._speculator = Speculator(model, clock)

    def run(self, tick: Tick) -> TickOutcome:
        if tick.transfers:
            self.transfer(tick.transfers)
        row_count = len(tick.jobs) + (self._add_drafts(tick) if tick.drafts else 0)
        if tick.runs_singly or not tick.jobs:
            return self._run_singly(tick)
        started_s = self._clock()
        try:
            result = self._executor.step(tick.batch)
        except Exception as error:
            logger.exception("A step failed; retrying its %d requests singly", len(tick.jobs))
            self._speculator.pass_over_tick()
            if self._has_state:  # the scheduler must first take each back to a snapshot
                failures = dict.fromkeys(range(len(tick.jobs)), error)
                return TickOutcome(StepResult([], [], []), failures, was_retried=True)
            return self._run_singly(tick)
        is_overlapped = self._may_have_run_ahead or tick.batch.continues
        self._may_have_run_ahead = tick.batch.continues
        if tick.prefill_units or is_overlapped:
            self._speculator.pass_over_tick()
        else:
            self._speculator.observe(len(tick.jobs), row_count, self._clock() - started_s)
        return TickOutcome(result, {})

    def transfer(self, transfers: Transfers) -> None:
        """The copies are a step of their own, so that a batch that fails leaves snapshots sound."""
        if transfers.slot_copies:
            self._executor.step(Batch(slot_copies=transfers.slot_copies))
        if self._disk:
            for load in transfers.loads:
                self._disk.start_load(load)
            for save in transfers.saves:
                self._disk.start_save(save)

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
                openings.append((job, draft))
        if openings:
            self._speculator.fill(openings, len(segments), len(segments) + forced_count)
        added_count = 0
        for index, draft in tick.drafts.items():
            job = tick.jobs[index]
            if draft.token_ids or job.work.grammar:
                segments[index] = _lengthened(segments[index], job, draft, sure=self._has_state)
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


def _lengthened(segment: Segment, job: Job, draft: Draft, *, sure: bool) -> Segment:
    """The segment with a row for each drafted token that its grammar, if it has one, allows.

    With `sure`, the grammar must allow no other, since a row can't be taken back.
    """
    if job.work.grammar:
        masks = job.work.grammar.masks_along(draft.token_ids)
        for count, mask in enumerate(masks[:-1] if sure else (), 1):
            if np.unpackbits(mask[mask != 0].view(np.uint8)).sum() > 1:
                masks = masks[:count]
                break
        draft.token_ids = draft.token_ids[: len(masks) - 1]
        segment = segment._replace(masks=[None] * (len(segment.targets) - 1) + [*masks])
    return segment._replace(
        token_ids=[*segment.token_ids, *draft.token_ids],
        targets=[*segment.targets, *[SAMPLE] * len(draft.token_ids)],
        history=segment.history and [*segment.history, *draft.token_ids],
    )
