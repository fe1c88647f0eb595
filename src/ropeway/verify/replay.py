"""Works out a request's answer many tokens at a step, given good guesses of it.

A token is taken only if the sampler gives it after the tokens before it. So the result is the one
that generating gives, bit for bit, whatever is guessed.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ropeway.compute.batch import (
    NO_ADAPTER,
    NO_SLOT,
    NO_TOKEN,
    SAMPLE,
    Batch,
    Segment,
    StepResult,
    TokenMask,
)
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.errors import ExecutionError
from ropeway.core.request import PreparedRequest
from ropeway.core.results import GenerationResult
from ropeway.engine.image_encoder import encode_at_once
from ropeway.engine.output import OutputProcessor
from ropeway.models.language_model import LanguageModel
from ropeway.verify.guesses import Guesser

_LIVE_SLOT, _SNAPSHOT_SLOT = 0, 1
_TOKENS_TO_QUOTE = 6  # A replay that is cut off still shows how the model goes on.


class Expected(NamedTuple):
    """What a record says of one choice."""

    text: str
    """All its texts in a row: thoughts, answer and calls."""
    token_ids: Sequence[int]
    most_tokens: int
    """A replay that gets this far cannot be the recorded answer, and is cut off."""


class Replayer:
    """Replays one request at a time on an executor that nothing else is stepping."""

    def __init__(self, executor: StepExecutor[LanguageModel]) -> None:
        self._executor = executor
        self._short_context_tokens = executor.short_context_tokens or sys.maxsize
        self._computed: list[int] = []
        """The tokens that the pages and the live slot hold. The next request may share some."""
        self._computed_as: tuple[int, bool, list[bytes]] = NO_ADAPTER, False, []
        """Their adapter, whether they took LongRoPE's long factors, and their images."""
        self._snapshot_length = 0

    def replay(self, request: PreparedRequest, expected: Sequence[Expected]) -> GenerationResult:
        """Raises `ExecutionError` where generating would."""
        first = OutputProcessor("replay", request, self._executor.model)
        outputs = [first, *(first.fork() for _ in range(1, request.n))]
        for output, choice in zip(outputs, expected, strict=True):
            self._replay_choice(output, choice)
        return first.result()

    def _replay_choice(self, output: OutputProcessor, expected: Expected) -> None:
        request, model = output.request, self._executor.model
        tokenizer = model.tokenizer
        spell = tokenizer.visible_bytes if request.skip_special_tokens else tokenizer.token_bytes
        guesser = Guesser(expected.text, expected.token_ids, tokenizer, spell)
        said = ""
        while True:
            self._catch_up(output)
            guessed, masks = self._guess(output, guesser)
            targets = [SAMPLE] * (len(guessed) + 1)
            result = self._step(output, [output.token_ids[-1], *guessed], targets, masks)
            for row, guess in enumerate([*guessed, None]):
                token_id = result.token_ids[row]
                chunk = output.add_token(token_id, *_scores(result, row))
                if chunk.finish_reason:
                    return
                said += chunk.text
                guesser.follow(token_id, is_miss=guess not in (None, token_id))
                if token_id != guess:
                    break
            has_strayed = request.reply_format.is_plain_text and said.strip() not in expected.text
            if has_strayed or output.completion_tokens >= expected.most_tokens:
                limit = output.completion_tokens + min(output.tokens_left, _TOKENS_TO_QUOTE)
                output.request = replace(request, max_tokens=limit)

    def _guess(
        self, output: OutputProcessor, guesser: Guesser
    ) -> tuple[list[int], Sequence[TokenMask]]:
        """The tokens to try after the known ones, and a mask for each position, if it has any."""
        if (closing := output.closing_mask) is not None:
            return [], [closing]
        room = max(0, output.free_token_count - 1)
        if (short_room := self._short_context_tokens - len(output.token_ids)) >= 0:
            room = min(room, short_room)
        vocabulary = range(self._executor.model.vocab_size)
        guessed = [id_ if id_ in vocabulary else 0 for id_ in guesser.guess(room)]
        if output.grammar is None:
            return guessed, ()
        output.grammar.advance(output.token_ids)
        return output.grammar.masks_along(guessed)()

    def _catch_up(self, output: OutputProcessor) -> None:
        """Leaves all the known tokens computed but the last, and the prompt scored."""
        token_ids, unscored = output.token_ids, output.first_unscored_position
        last = len(token_ids) - 1
        adapter = output.adapter.number if output.adapter else NO_ADAPTER
        images = [image.digest for image in output.request.images]
        computed_as = adapter, len(token_ids) > self._short_context_tokens, images
        reusable = last if unscored is None else unscored
        self._keep(token_ids[:reusable] if computed_as == self._computed_as else [])
        self._computed_as = computed_as
        while (start := len(self._computed)) < last:
            end = min(last, start + self._executor.full_speed_tokens)
            if output.inserts:
                encode_at_once(self._executor, output.inserts, start)
                end = start + output.inserts.whole_count(start, end - start)
            targets = () if unscored is None else token_ids[max(start, unscored) + 1 : end + 1]
            result = self._step(output, token_ids[start:end], targets)
            for row in range(len(targets)):
                output.add_prompt_score(*_scores(result, row))
        if self._executor.state_slot_count > _SNAPSHOT_SLOT and last:
            self._executor.step(Batch(slot_copies=[(_LIVE_SLOT, _SNAPSHOT_SLOT)]))
            self._snapshot_length = last

    def _keep(self, token_ids: list[int]) -> None:
        """Forgets what was computed past the start that it shares with these."""
        computed = self._computed
        pairs = enumerate(zip(computed, token_ids, strict=False))
        length = next((i for i, (a, b) in pairs if a != b), min(len(computed), len(token_ids)))
        if length < self._snapshot_length:
            self._snapshot_length = 0
        if self._executor.state_slot_count and length < len(computed):
            length = self._snapshot_length  # Recurrent state moves only forward.
            if length:
                self._executor.step(Batch(slot_copies=[(_SNAPSHOT_SLOT, _LIVE_SLOT)]))
        del computed[length:]

    def _step(
        self,
        output: OutputProcessor,
        token_ids: list[int],
        targets: Sequence[int],
        masks: Sequence[TokenMask] = (),
    ) -> StepResult:
        executor, start = self._executor, len(self._computed)
        self._computed += token_ids
        page_count = -(-len(self._computed) // executor.page_tokens) * len(executor.cache_windows)
        adapter, is_long, _ = self._computed_as
        end = len(self._computed)
        inserts, rotary_lag = output.inserts.of_segment(start, end) if output.inserts else ((), 0)
        segment = Segment(
            token_ids,
            start,
            list(range(page_count)),
            targets,
            output.sampling,
            self._computed if output.sampling.needs_history else (),
            masks,
            _LIVE_SLOT if executor.state_slot_count else NO_SLOT,
            is_long,
            adapter=adapter,
            inserts=inserts,
            rotary_lag=rotary_lag,
        )
        return executor.step(Batch([segment]))


def _scores(result: StepResult, row: int) -> tuple[float, list[tuple[int, float]]]:
    if result.token_ids[row] == NO_TOKEN:
        raise ExecutionError("The model gave no token.")
    return result.logprobs[row], result.top_logprobs[row]
