"""Output processing: turns what the model gives into chunks, and decides when a request ends."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ropeway.chat.reply_parser import end_token_ids, hides_markers, parse_message
from ropeway.chat.reply_text import ReplyText
from ropeway.chat.thinking_budget import ThinkingBudget
from ropeway.compute.batch import Sampling, TokenMask
from ropeway.core.request import GenerationRequest, PreparedRequest
from ropeway.core.results import (
    Choice,
    FinishReason,
    GenerationResult,
    Message,
    TokenChunk,
    TokenLogprob,
    Usage,
)
from ropeway.core.sampling import SAMPLING_FIELDS
from ropeway.engine.inserts import Inserts
from ropeway.models.language_model import LanguageModel
from ropeway.text.stop_strings import StopStrings

if TYPE_CHECKING:
    from ropeway.text.grammar.matcher import GrammarCursor

TopLogprobs = Sequence[tuple[int, float]]


class BaseOutputProcessor:
    """A choice's tokens and text so far. `token_ids` starts with the prompt's, if known."""

    def __init__(self, request_id: str, request: GenerationRequest) -> None:
        self.request_id = request_id
        self.request = request
        self.token_ids = list(request.prompt_token_ids or ())
        self.prompt_length = len(self.token_ids)
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.system_fingerprint: str | None = None
        self.prompt_logprobs: list[TokenLogprob | None] | None = None
        self._logprobs: list[TokenLogprob] | None = None if request.logprobs is None else []
        self._texts: list[str] = []
        self._finish_reason: FinishReason | None = None
        self._stop_string: str | None = None
        self._choices = [self]

    def result(self) -> GenerationResult:
        """The whole request's result, once every choice has finished."""
        choices, first = self._choices, self._choices[0]
        completion_tokens = sum(choice.completion_tokens for choice in choices)
        result = GenerationResult(
            request_id=self.request_id,
            choices=[choice._as_choice(index) for index, choice in enumerate(choices)],
            usage=Usage(self.prompt_length, completion_tokens, first.cached_tokens),
            prompt_logprobs=self.prompt_logprobs,
            system_fingerprint=self.system_fingerprint,
            seed=told_seed(self.request),
        )
        choices.clear()  # a cycle, which would keep their memory until the next collection
        return result

    def _as_choice(self, index: int) -> Choice:
        assert self._finish_reason
        text = "".join(self._texts)
        return Choice(
            index=index,
            text=text,
            message=self._message(text),
            token_ids=self.token_ids[self.prompt_length :],
            finish_reason=self._finish_reason,
            logprobs=self._logprobs,
            stop_string=self._stop_string,
        )

    def _message(self, text: str) -> Message:
        return Message(text)


class OutputProcessor(BaseOutputProcessor):
    """Detokenizes one choice's sampled tokens, and checks its stop conditions."""

    request: PreparedRequest

    def __init__(
        self, request_id: str, request: PreparedRequest, model: LanguageModel, index: int = 0
    ) -> None:
        super().__init__(request_id, request)
        self._model = model
        self._index = index
        self.adapter = model.adapters[request.adapter] if request.adapter else None
        self.system_fingerprint = model.system_fingerprint(
            request.adapter, has_grammar=bool(request.constraint)
        )
        self.inserts = None
        if request.images:
            is_scored = request.prompt_logprobs is not None
            self.inserts = Inserts(self.token_ids, request.images, model, is_scored=is_scored)
        ignores_eos = request.ignore_eos and not request.constraint
        format_ends = end_token_ids(request.reply_format, model.tokenizer)
        eos_ids = () if ignores_eos else (*model.generation_defaults.eos_token_ids, *format_ends)
        self.stop_ids = frozenset((*eos_ids, *request.stop_token_ids))
        self.sampling = _sampling_of(request, model.vocab_size, index, self.stop_ids)
        self.grammar = _grammar_cursor(request) if request.constraint else None
        self._budget: ThinkingBudget | None = None
        budget = request.thinking_token_budget
        if budget is not None and budget >= 0 and request.reply_format.thinking:
            self._budget = ThinkingBudget(budget, request.reply_format, model.tokenizer)
        if request.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
        self._output_text = self._new_text(keep_special_tokens=not request.skip_special_tokens)

    def fork(self) -> "OutputProcessor":
        """The request's next choice. The prompt must be scored already."""
        other = OutputProcessor(self.request_id, self.request, self._model, len(self._choices))
        other.prompt_logprobs = self.prompt_logprobs
        other._choices = self._choices
        self._choices.append(other)
        return other

    @property
    def tokens_left(self) -> int:
        return (self.request.max_tokens or 0) - self.completion_tokens

    @property
    def free_token_count(self) -> int:
        """How many of `tokens_left` are sure to come before its thought has to be closed."""
        left = self.tokens_left
        return min(left, self._budget.free_token_count) if self._budget else left

    @property
    def closing_mask(self) -> TokenMask | None:
        """Allows only the next token that closes its thought, while that is over its budget."""
        if self._budget is None or (token_id := self._budget.forced_token_id) is None:
            return None
        mask = np.zeros(-(-self._model.vocab_size // 32), np.uint32)
        mask[token_id // 32] = 1 << token_id % 32
        return mask.view(np.int32)

    @property
    def first_unscored_position(self) -> int | None:
        """The first position whose logits are still needed to score the prompt token after it."""
        if self.prompt_logprobs is None or len(self.prompt_logprobs) == self.prompt_length:
            return None
        return len(self.prompt_logprobs) - 1

    def add_prompt_score(self, logprob: float, top: TopLogprobs) -> None:
        scores = self.prompt_logprobs
        assert scores is not None
        token_id = self.token_ids[len(scores)]
        scores.append(TokenLogprob(token_id, logprob, top[: self.request.prompt_logprobs]))

    def add_token(self, token_id: int, logprob: float, top: TopLogprobs) -> TokenChunk:
        """The chunk that carries this token. It has a `finish_reason` if it is the last."""
        request = self.request
        if request.max_tokens == 0:
            self._finish_reason = "length"
            return TokenChunk(
                index=self._index,
                prompt_logprobs=self.prompt_logprobs,
                finish_reason="length",
                system_fingerprint=self.system_fingerprint,
            )
        self.token_ids.append(token_id)
        self.completion_tokens = count = self.completion_tokens + 1
        if self._budget:
            self._budget.push(token_id)
            self._budget = None if self._budget.is_over else self._budget
        is_stop_id = token_id in self.stop_ids
        output = self._output_text
        text = "" if is_stop_id else output.push(token_id, may_stop=count > request.min_tokens)
        chunk = TokenChunk(
            text, (token_id,), index=self._index, system_fingerprint=self.system_fingerprint
        )
        if count == 1:
            chunk.prompt_logprobs = self.prompt_logprobs
        if self._logprobs is not None:
            chunk.logprobs = (TokenLogprob(token_id, logprob, top[: request.logprobs]),)
            self._logprobs += chunk.logprobs
        if is_stop_id or output.stop_string or count == request.max_tokens:
            chunk.text += output.finish()
            self._stop_string = output.stop_string
            has_stopped = is_stop_id or output.stop_string
            chunk.finish_reason = self._finish_reason = "stop" if has_stopped else "length"
        self._texts.append(chunk.text)
        return chunk

    def _new_text(self, *, keep_special_tokens: bool) -> ReplyText:
        return ReplyText(
            self._model.tokenizer,
            self.request.prompt_token_ids or (),
            self.request.stop_strings,
            keep_special_tokens=keep_special_tokens,
            reply_format=self.request.reply_format,
        )

    def _message(self, text: str) -> Message:
        request, tokenizer = self.request, self._model.tokenizer
        if not request.parses_reply:
            return Message(text, output_type=request.output_type)
        if request.skip_special_tokens and hides_markers(request.reply_format, tokenizer):
            marked = self._new_text(keep_special_tokens=True)
            text = "".join(
                marked.push(token_id, may_stop=count > request.min_tokens)
                for count, token_id in enumerate(self.token_ids[self.prompt_length :], start=1)
                if token_id not in self.stop_ids
            )
            text += marked.finish()
        message = parse_message(request.reply_format, text, self._finish_reason or "stop")
        return replace(message, output_type=request.output_type)


class SerialOutputProcessor(BaseOutputProcessor):
    """Collects the pieces that a serial model yields, and checks its stop conditions."""

    def __init__(self, request_id: str, request: GenerationRequest) -> None:
        super().__init__(request_id, request)
        self._stop_strings = StopStrings(request.stop_strings)

    def add_piece(self, piece: TokenChunk) -> TokenChunk:
        """The piece as the caller may see it. Text without token ids counts as one token."""
        self.token_ids += piece.token_ids
        self.completion_tokens += len(piece.token_ids) or bool(piece.text)
        if piece.logprobs is not None:
            self._logprobs = self._logprobs or []
            self._logprobs += piece.logprobs
        if piece.prompt_logprobs is not None:
            self.prompt_logprobs = list(piece.prompt_logprobs)
        chunk = replace(piece, text=self._stop_strings.push(piece.text))
        max_tokens = self.request.max_tokens
        self._stop_string = self._stop_strings.matched
        if self._stop_string:
            chunk.finish_reason = "stop"
        elif max_tokens is not None and self.completion_tokens >= max_tokens:
            chunk.finish_reason = chunk.finish_reason or "length"
        if chunk.finish_reason:
            chunk.text += self._stop_strings.finish()
            self._finish_reason = chunk.finish_reason
        self._texts.append(chunk.text)
        return chunk


def told_seed(request: GenerationRequest) -> int | None:
    """The seed that its answer reports: none if the seed has no say."""
    return int(request.seed) if request.seed is not None and request.temperature != 0 else None


def _grammar_cursor(request: GenerationRequest) -> "GrammarCursor":
    from ropeway.text.grammar.matcher import CompiledConstraint, GrammarCursor

    assert isinstance(request.constraint, CompiledConstraint)
    return GrammarCursor(request.constraint, len(request.prompt_token_ids or ()))


def _sampling_of(
    request: GenerationRequest, vocab_size: int, choice: int, stop_ids: frozenset[int]
) -> Sampling:
    prompt_length = len(request.prompt_token_ids or ())
    counts = [count for count in (request.logprobs, request.prompt_logprobs) if count is not None]
    numbers: dict[str, Any] = {
        name: declared.range.kind(getattr(request, name))
        for name, declared in SAMPLING_FIELDS.items()
    }
    if not 0 < numbers["top_k"] < vocab_size:
        numbers["top_k"] = 0
    return Sampling(
        **numbers,
        seed=int(request.seed or 0) % 2**64,
        choice=choice,
        top_logprob_count=min(int(max(counts)), vocab_size) if counts else None,
        prompt_length=prompt_length,
        logit_bias=[(int(id_), float(bias)) for id_, bias in (request.logit_bias or {}).items()],
        suppressed_ids=[int(id_) for id_ in stop_ids if request.min_tokens and id_ < vocab_size],
        suppressed_until=prompt_length + int(request.min_tokens),
    )
