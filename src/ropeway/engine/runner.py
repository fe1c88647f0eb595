"""The model runner: drafts, masks and then the forward pass, outside the scheduler's lock."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ropeway.compute.batch import SAMPLE, Batch, Segment, StepResult
from ropeway.compute.step_executor import StepExecutor
from ropeway.engine.cache.disk_tier import DiskTier
from ropeway.engine.cache.transfers import Transfers
from ropeway.engine.image_encoder import ImageEncoder
from ropeway.engine.scheduling.masking import Masker
from ropeway.engine.scheduling.tick import Tick, TickOutcome
from ropeway.engine.speculation.draft_model import DraftModel
from ropeway.engine.speculation.speculator import Speculator

if TYPE_CHECKING:
    from ropeway.text.grammar.matcher import Masks

logger = logging.getLogger(__name__)


class TickRunner:
    """Runs planned ticks. It may read requests' tokens unlocked, as only `commit` changes them."""

    def __init__(
        self,
        executor: StepExecutor[Any],
        masker: Masker,
        draft_executor: StepExecutor[Any] | None = None,
        disk: DiskTier | None = None,
        clock: Callable[[], float] = time.perf_counter,
        images: ImageEncoder | None = None,
    ) -> None:
        self._images = images
        self._masker = masker
        self._executor = executor
        self._disk = disk
        self._clock = clock
        self._has_state = executor.state_slot_count > 0
        self._may_have_run_ahead = False
        model = DraftModel(draft_executor, executor) if draft_executor else None
        self._speculator = Speculator(model, clock)

    def run(self, tick: Tick) -> TickOutcome:
        if tick.encoding and self._images:
            try:
                encoded_end = self._images.advance(*tick.encoding)
            except Exception as error:
                logger.exception("An image could not be encoded")
                return self._run_batch(tick)._replace(encoding_failure=error)
            return self._run_batch(tick)._replace(encoded_end=encoded_end)
        return self._run_batch(tick)

    def _run_batch(self, tick: Tick) -> TickOutcome:
        if tick.transfers:
            self.transfer(tick.transfers)
        added_count = self._add_drafts(tick) if tick.drafts else 0
        row_count = len(tick.reqs) + added_count
        if tick.runs_singly or not tick.reqs:
            return self._run_singly(tick)
        started_s = self._clock()
        try:
            result = self._executor.step(tick.batch)
        except Exception as error:
            logger.exception("A step failed; retrying its %d requests singly", len(tick.reqs))
            self._speculator.pass_over_tick()
            if self._has_state:  # the scheduler must first take each back to a snapshot
                failures = dict.fromkeys(range(len(tick.reqs)), error)
                return TickOutcome(StepResult([], [], []), failures, was_retried=True)
            return self._run_singly(tick)
        is_overlapped = self._may_have_run_ahead or tick.batch.continues
        self._may_have_run_ahead = tick.batch.continues
        if tick.prefill_units or is_overlapped:
            self._speculator.pass_over_tick()
        else:
            self._speculator.observe(len(tick.reqs), row_count, self._clock() - started_s)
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
        reqs, drafts, segments = tick.reqs, tick.drafts, tick.batch.segments
        constrained = {
            i: (reqs[i], draft.room) for i, draft in drafts.items() if reqs[i].work.grammar
        }
        masks = self._masker.next_masks(constrained)
        late = constrained.keys() - masks.keys()
        openings = {}
        for index, draft in drafts.items():
            if index in masks:
                draft.token_ids = masks[index].token_ids
            if draft.history and draft.room and not draft.token_ids and index not in late:
                draft.room = min(draft.room, self._executor.max_guess_count or draft.room)
                openings[index] = reqs[index], draft
        if openings:
            count = len(segments) - len(late)
            forced_count = sum([len(found.token_ids) for found in masks.values()])
            self._speculator.fill(list(openings.values()), count, count + forced_count)
            guessed = [index for index in openings if index in masks and drafts[index].token_ids]
            masks |= self._masker.masks_along({i: (reqs[i], drafts[i].token_ids) for i in guessed})
        for index, draft in drafts.items():
            if index in masks:
                draft.token_ids = masks[index].token_ids
                segments[index] = _masked(segments[index], masks[index])
            if draft.token_ids:
                segments[index] = _lengthened(segments[index], draft.token_ids, index in openings)
        if late:
            tick.leave_out(late)
        return sum([len(draft.token_ids) for draft in drafts.values()])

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


def _masked(segment: Segment, found: "Masks") -> Segment:
    return segment._replace(masks=[None] * (len(segment.targets) - 1) + [*found.masks])


def _lengthened(segment: Segment, drafted: Sequence[int], is_guessed: bool) -> Segment:
    return segment._replace(
        token_ids=[*segment.token_ids, *drafted],
        targets=[*segment.targets, *[SAMPLE] * len(drafted)],
        history=segment.history and [*segment.history, *drafted],
        guess_count=len(drafted) if is_guessed else 0,
    )
