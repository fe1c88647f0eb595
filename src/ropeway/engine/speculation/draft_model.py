"""Guesses with a smaller model, which has a KV pool of its own."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from ropeway.compute.batch import SAMPLE, Batch, Segment, StepResult
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.errors import ModelLoadError
from ropeway.engine.job import Job
from ropeway.engine.speculation.acceptance import moved_toward
from ropeway.engine.speculation.draft import TYPICAL_MODEL_CHANCE, Draft
from ropeway.engine.speculation.draft_pages import DraftPages
from ropeway.models.language_model import LanguageModel

logger = logging.getLogger(__name__)

_MAX_READ_TOKENS = 128  # in one tick
_UP_TO_DATE_TOKENS = 4
_RECOVERY_RATE = 0.01  # or a request that it stopped guessing for could never win it back
_VOCABULARY_STRIDE = 7  # a mismatch costs only speed, so a sample of the tokens is proof enough


class Guesser:
    """The draft model's work for one job in one tick."""

    def __init__(self, job: Job, draft: Draft) -> None:
        assert draft.history
        self.job, self.draft, self.history = job, draft, draft.history
        self.page_ids: Sequence[int] = ()
        self.sampling = replace(job.work.sampling, top_logprob_count=0)
        self.token_ids: list[int] = []
        self.chances: list[float] = []
        self.kinds: list[int] = []
        self.has_ended = False

    @property
    def unread_count(self) -> int:
        """How many tokens the draft model must read in steps of their own, before it can guess."""
        count = len(self.job.work.token_ids) - self.history.model_computed
        return count if count > _UP_TO_DATE_TOKENS else 0

    def segment(
        self, token_ids: list[int], start: int, targets: Sequence[int], text: Sequence[int] = ()
    ) -> Segment:
        """It is long if the job is, since the draft model's pages go by the job's hashes."""
        return Segment(
            token_ids, start, self.page_ids, targets, self.sampling, text, is_long=self.job.is_long
        )


class DraftModel:
    """It samples with the request's own noise, so that it agrees more often than by chance."""

    def __init__(
        self, executor: StepExecutor[LanguageModel], target: StepExecutor[LanguageModel]
    ) -> None:
        _require_same_vocabulary(executor.model, target.model)
        if executor.state_slot_count:
            raise ModelLoadError(
                f"{executor.model.name} can't be a draft model: its recurrent state can't take "
                "back a wrong guess."
            )
        if executor.page_tokens != target.page_tokens:
            raise ValueError("A draft model needs pages of the same size as its target's.")
        self._executor = executor
        self._vocab_size = min(executor.model.vocab_size, target.model.vocab_size)
        self._pages = DraftPages(executor)

    def release_stopped(self) -> None:
        self._pages.release_stopped()

    def join(self, job: Job, draft: Draft) -> Guesser | None:
        """Learn how the last guesses fared. None if the draft model can't serve the job now."""
        guesser = Guesser(job, draft)
        history, text = guesser.history, job.work.token_ids
        for is_right in history.model_odds.settle(text):
            history.model_chance = moved_toward(history.model_chance, is_right)
        history.model_chance = moved_toward(
            history.model_chance, TYPICAL_MODEL_CHANCE, _RECOVERY_RATE
        )
        is_too_long = len(text) + draft.room > self._executor.model.max_model_len
        if history.is_over or history.model_has_failed or is_too_long:
            return None
        self._find_computed(guesser)
        return guesser

    def catch_up(self, guessers: list[Guesser]) -> list[Guesser]:
        """Read what these jobs wrote unseen, as far as one tick allows. Returns those ready."""
        for guesser in guessers:
            token_count = len(guesser.job.work.token_ids) + guesser.draft.room
            guesser.page_ids = self._pages.page_table(guesser.history, token_count) or ()
        guessers = [guesser for guesser in guessers if guesser.page_ids]
        budget = _MAX_READ_TOKENS
        readers, segments = [], []
        for guesser in guessers:
            start, text = guesser.history.model_computed, guesser.job.work.token_ids
            if budget and guesser.unread_count:
                unread = text[start : min(start + budget, len(text) - 1)]
                budget -= len(unread)
                readers.append(guesser)
                segments.append(guesser.segment(unread, start, ()))
        if segments and self._run(readers, segments):
            for guesser, segment in zip(readers, segments, strict=True):
                self._advance(guesser, segment.start_position + len(segment.token_ids))
        return [guesser for guesser in guessers if not guesser.unread_count]

    def guess(self, guessers: list[Guesser]) -> None:
        """Add one token to each."""
        segments = []
        for guesser in guessers:
            known = guesser.job.work.token_ids
            unread = guesser.token_ids[-1:] or known[guesser.history.model_computed :]
            start = len(known) + len(guesser.token_ids) - len(unread)
            text = known + guesser.token_ids if guesser.sampling.needs_history else ()
            segments.append(guesser.segment(unread, start, (SAMPLE,), text))
        if result := self._run(guessers, segments):
            for sampled in zip(guessers, result.token_ids, result.logprobs, strict=True):
                self._add(*sampled)

    def _add(self, guesser: Guesser, token_id: int, logprob: float) -> None:
        history = guesser.history
        self._advance(guesser, len(guesser.job.work.token_ids))
        history.model_guessed = guesser.token_ids.copy()
        if not 0 <= token_id < self._vocab_size:
            guesser.has_ended = True
            return
        chances = history.model_odds.chances
        kind = min(int(math.exp(logprob) * len(chances)), len(chances) - 1)
        guesser.token_ids.append(token_id)
        guesser.kinds.append(kind)
        guesser.chances.append(chances[kind])
        history.model_odds.expect(history.model_computed, guesser.token_ids, guesser.kinds)
        is_full = len(guesser.token_ids) == guesser.draft.room
        guesser.has_ended = is_full or token_id in guesser.job.work.stop_ids

    def _run(self, guessers: list[Guesser], segments: list[Segment]) -> StepResult | None:
        """A draft model that fails costs its requests their guesses, and nothing else."""
        try:
            return self._executor.step(Batch(segments))
        except Exception:
            logger.exception("The draft model failed; its requests go on without it")
            for guesser in guessers:
                guesser.has_ended = guesser.history.model_has_failed = True
            return None

    def _advance(self, guesser: Guesser, computed: int) -> None:
        self._pages.advance(guesser.history, guesser.job.page_hashes, computed)

    def _find_computed(self, guesser: Guesser) -> None:
        """Count its right guesses as read, and the pages that it filled for another request."""
        history, text = guesser.history, guesser.job.work.token_ids
        for token_id in history.model_guessed:
            if history.model_computed >= len(text) - 1 or text[history.model_computed] != token_id:
                break
            self._advance(guesser, history.model_computed + 1)
        history.model_guessed = ()
        skippable = (len(text) - 1) // self._executor.page_tokens
        self._pages.skip_read(history, guesser.job.page_hashes[:skippable])


def _require_same_vocabulary(draft: LanguageModel, target: LanguageModel) -> None:
    for token_id in range(0, max(draft.vocab_size, target.vocab_size), _VOCABULARY_STRIDE):
        if draft.tokenizer.token_bytes(token_id) != target.tokenizer.token_bytes(token_id):
            raise ModelLoadError(
                f"{draft.name} can't draft for {target.name}: their vocabularies differ, "
                f"as at token {token_id}."
            )
