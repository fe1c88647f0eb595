"""Drafting with a smaller model, which has a KV pool of its own."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from ropeway.compute.batch import SAMPLE, Batch, Segment, StepResult
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.errors import ModelLoadError
from ropeway.engine.cache.page_pool import PagePool
from ropeway.engine.request_state import RequestState
from ropeway.engine.speculation.acceptance import moved_toward
from ropeway.engine.speculation.draft import TYPICAL_MODEL_CHANCE, Draft, DraftHistory
from ropeway.models.language_model import LanguageModel

logger = logging.getLogger(__name__)

_MAX_READ_TOKENS = 128  # in one tick
_UP_TO_DATE_TOKENS = 4
_RECOVERY_RATE = 0.01  # or a request that it stopped guessing for could never win it back
_VOCABULARY_STRIDE = 7  # a mismatch costs only speed, so a sample of the tokens is proof enough


class Proposal:
    """The draft model's work for one request in one tick."""

    def __init__(self, req: RequestState, draft: Draft) -> None:
        assert draft.history
        self.req, self.draft, self.history = req, draft, draft.history
        self.page_ids: Sequence[int] = ()
        self.sampling = replace(req.work.sampling, top_logprob_count=0)
        self.token_ids: list[int] = []
        self.chances: list[float] = []
        self.kinds: list[int] = []
        self.has_ended = False

    @property
    def unread_count(self) -> int:
        """How many tokens the draft model must read in steps of their own, before it can guess."""
        count = len(self.req.work.token_ids) - self.history.model_computed
        return count if count > _UP_TO_DATE_TOKENS else 0

    def segment(
        self, token_ids: list[int], start: int, targets: Sequence[int], text: Sequence[int] = ()
    ) -> Segment:
        """It is long if the request is, since the draft model's pages go by its hashes."""
        return Segment(
            token_ids, start, self.page_ids, targets, self.sampling, text, is_long=self.req.is_long
        )


class _DraftPages:
    """The draft model's KV pool, in rows: a page of every cache group, whatever its window.

    `hashes` are a request's own, so what the draft model read for one request serves the next.
    Only the thread that runs ticks touches it.
    """

    def __init__(self, executor: StepExecutor[LanguageModel]) -> None:
        self._page_tokens = executor.page_tokens
        self._group_count = len(executor.cache_windows)
        self._pool = PagePool(executor.page_count // self._group_count)
        self._rows_of: dict[DraftHistory, list[int]] = {}

    def release_stopped(self) -> None:
        for history in [history for history in self._rows_of if history.is_over]:
            self._pool.release(self._rows_of.pop(history))

    def skip_read(self, history: DraftHistory, hashes: Sequence[bytes]) -> None:
        rows = self._rows_of.setdefault(history, [])
        for index in range(history.model_computed // self._page_tokens, len(hashes)):
            if (row := self._pool.find(hashes[index])) is None:
                return
            self._pool.share(row)
            self._pool.release(rows[index : index + 1])
            rows[index : index + 1] = [row]
            history.model_computed = (index + 1) * self._page_tokens

    def page_table(self, history: DraftHistory, token_count: int) -> list[int] | None:
        """With room for so many tokens, or None if the pool has not that much."""
        rows, groups = self._rows_of[history], range(self._group_count)
        missing = -(-token_count // self._page_tokens) - len(rows)
        if missing > self._pool.free_count:
            return None
        rows += [self._pool.take() for _ in range(missing)]
        return [row * len(groups) + group for row in rows for group in groups]

    def advance(self, history: DraftHistory, hashes: Sequence[bytes], computed: int) -> None:
        end = min(computed // self._page_tokens, len(hashes))
        for index in range(history.model_computed // self._page_tokens, end):
            self._pool.publish(self._rows_of[history][index], hashes[index])
        history.model_computed = computed


class DraftModel:
    """A drafter that samples with the request's own noise, and so agrees more than by chance."""

    def __init__(
        self, executor: StepExecutor[LanguageModel], target: StepExecutor[LanguageModel]
    ) -> None:
        if pooler := executor.model.pooler:
            raise ModelLoadError(f"{executor.model.name} is for {pooler.task}, and can't draft.")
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
        self._pages = _DraftPages(executor)

    def release_stopped(self) -> None:
        self._pages.release_stopped()

    def join(self, req: RequestState, draft: Draft) -> Proposal | None:
        """Learn how the last guesses fared. None if the draft model can't serve the request now."""
        proposal = Proposal(req, draft)
        history, text = proposal.history, req.work.token_ids
        for is_right in history.model_acceptance.settle(text):
            history.model_chance = moved_toward(history.model_chance, is_right)
        history.model_chance = moved_toward(
            history.model_chance, TYPICAL_MODEL_CHANCE, _RECOVERY_RATE
        )
        is_too_long = len(text) + draft.room > self._executor.model.max_model_len
        if history.is_over or history.model_has_failed or is_too_long:
            return None
        self._find_computed(proposal)
        return proposal

    def catch_up(self, proposals: list[Proposal]) -> list[Proposal]:
        """Read what these requests wrote unseen, as far as one tick allows. Returns those ready."""
        for proposal in proposals:
            token_count = len(proposal.req.work.token_ids) + proposal.draft.room
            proposal.page_ids = self._pages.page_table(proposal.history, token_count) or ()
        proposals = [proposal for proposal in proposals if proposal.page_ids]
        budget = _MAX_READ_TOKENS
        readers, segments = [], []
        for proposal in proposals:
            start, text = proposal.history.model_computed, proposal.req.work.token_ids
            if budget and proposal.unread_count:
                unread = text[start : min(start + budget, len(text) - 1)]
                budget -= len(unread)
                readers.append(proposal)
                segments.append(proposal.segment(unread, start, ()))
        if segments and self._run(readers, segments):
            for proposal, segment in zip(readers, segments, strict=True):
                self._advance(proposal, segment.start_position + len(segment.token_ids))
        return [proposal for proposal in proposals if not proposal.unread_count]

    def guess(self, proposals: list[Proposal]) -> None:
        """Add one token to each."""
        segments = []
        for proposal in proposals:
            known = proposal.req.work.token_ids
            unread = proposal.token_ids[-1:] or known[proposal.history.model_computed :]
            start = len(known) + len(proposal.token_ids) - len(unread)
            text = known + proposal.token_ids if proposal.sampling.needs_history else ()
            segments.append(proposal.segment(unread, start, (SAMPLE,), text))
        if result := self._run(proposals, segments):
            for sampled in zip(proposals, result.token_ids, result.logprobs, strict=True):
                self._add(*sampled)

    def _add(self, proposal: Proposal, token_id: int, logprob: float) -> None:
        history = proposal.history
        self._advance(proposal, len(proposal.req.work.token_ids))
        history.model_guessed = proposal.token_ids.copy()
        if not 0 <= token_id < self._vocab_size:
            proposal.has_ended = True
            return
        chances = history.model_acceptance.chances
        kind = min(int(math.exp(logprob) * len(chances)), len(chances) - 1)
        proposal.token_ids.append(token_id)
        proposal.kinds.append(kind)
        proposal.chances.append(chances[kind])
        history.model_acceptance.expect(history.model_computed, proposal.token_ids, proposal.kinds)
        is_full = len(proposal.token_ids) == proposal.draft.room
        proposal.has_ended = is_full or token_id in proposal.req.work.stop_ids

    def _run(self, proposals: list[Proposal], segments: list[Segment]) -> StepResult | None:
        """A draft model that fails costs its requests their guesses, and nothing else."""
        try:
            return self._executor.step(Batch(segments))
        except Exception:
            logger.exception("The draft model failed; its requests go on without it")
            for proposal in proposals:
                proposal.has_ended = proposal.history.model_has_failed = True
            return None

    def _advance(self, proposal: Proposal, computed: int) -> None:
        self._pages.advance(proposal.history, proposal.req.page_hashes, computed)

    def _find_computed(self, proposal: Proposal) -> None:
        """Count its right guesses as read, and the pages that it filled for another request."""
        history, text = proposal.history, proposal.req.work.token_ids
        for token_id in history.model_guessed:
            if history.model_computed >= len(text) - 1 or text[history.model_computed] != token_id:
                break
            self._advance(proposal, history.model_computed + 1)
        history.model_guessed = ()
        skippable = (len(text) - 1) // self._executor.page_tokens
        self._pages.skip_read(history, proposal.req.page_hashes[:skippable])


def _require_same_vocabulary(draft: LanguageModel, target: LanguageModel) -> None:
    for token_id in range(0, max(draft.vocab_size, target.vocab_size), _VOCABULARY_STRIDE):
        if draft.tokenizer.token_bytes(token_id) != target.tokenizer.token_bytes(token_id):
            raise ModelLoadError(
                f"{draft.name} can't draft for {target.name}: their vocabularies differ, "
                f"as at token {token_id}."
            )
