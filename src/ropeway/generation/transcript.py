"""A request's output so far: turns what the model gives into chunks, and decides when it ends."""

from collections.abc import Sequence
from dataclasses import replace

from ropeway.compute.batch import Sampling
from ropeway.core.request import GenerationRequest
from ropeway.core.results import (
    Choice,
    FinishReason,
    GenerationResult,
    TokenChunk,
    TokenLogprob,
    Usage,
)
from ropeway.models.language_model import LanguageModel
from ropeway.text.output_text import OutputText
from ropeway.text.stop_strings import StopStrings

TopLogprobs = Sequence[tuple[int, float]]


class Transcript:
    """What both kinds keep. `token_ids` starts with the prompt's, if they are known."""

    def __init__(self, request_id: str, request: GenerationRequest) -> None:
        self.request_id = request_id
        self.request = request
        self.token_ids = list(request.prompt_token_ids or ())
        self.prompt_length = len(self.token_ids)
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprob | None] | None = None
        self._logprobs: list[TokenLogprob] | None = None if request.logprobs is None else []
        self._texts: list[str] = []

    def result(self, finish_reason: FinishReason) -> GenerationResult:
        return GenerationResult(
            request_id=self.request_id,
            choices=[
                Choice(
                    index=0,
                    text="".join(self._texts),
                    token_ids=self.token_ids[self.prompt_length :],
                    finish_reason=finish_reason,
                    logprobs=self._logprobs,
                )
            ],
            usage=Usage(self.prompt_length, self.completion_tokens, self.cached_tokens),
            prompt_logprobs=self.prompt_logprobs,
        )


class TokenTranscript(Transcript):
    """Of a prepared request, whose tokens the engine samples one by one."""

    def __init__(self, request_id: str, request: GenerationRequest, model: LanguageModel) -> None:
        super().__init__(request_id, request)
        self.sampling = _sampling_of(request, model.vocab_size)
        if request.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
        self._output_text = OutputText(model.tokenizer, self.token_ids, request.stop_strings)
        eos_ids = () if request.ignore_eos else model.generation_defaults.eos_token_ids
        self._stop_ids = frozenset((*eos_ids, *request.stop_token_ids))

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
        max_tokens = self.request.max_tokens
        if max_tokens == 0:
            return TokenChunk(prompt_logprobs=self.prompt_logprobs, finish_reason="length")
        self.token_ids.append(token_id)
        self.completion_tokens += 1
        is_stop_id = token_id in self._stop_ids
        chunk = TokenChunk("" if is_stop_id else self._output_text.push(token_id), (token_id,))
        if self.completion_tokens == 1:
            chunk.prompt_logprobs = self.prompt_logprobs
        if self._logprobs is not None:
            chunk.logprobs = (TokenLogprob(token_id, logprob, top[: self.request.logprobs]),)
            self._logprobs += chunk.logprobs
        has_stopped = is_stop_id or self._output_text.stopped
        if has_stopped or self.completion_tokens == max_tokens:
            chunk.text += self._output_text.finish()
            chunk.finish_reason = "stop" if has_stopped else "length"
        self._texts.append(chunk.text)
        return chunk


class TextTranscript(Transcript):
    """Of a request whose output a serial model yields piece by piece."""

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
        if self._stop_strings.stopped:
            chunk.finish_reason = "stop"
        elif max_tokens is not None and self.completion_tokens >= max_tokens:
            chunk.finish_reason = chunk.finish_reason or "length"
        if chunk.finish_reason:
            chunk.text += self._stop_strings.finish()
        self._texts.append(chunk.text)
        return chunk


def _sampling_of(request: GenerationRequest, vocab_size: int) -> Sampling:
    counts = [count for count in (request.logprobs, request.prompt_logprobs) if count is not None]
    top_k = int(request.top_k or 0)
    return Sampling(
        temperature=float(request.temperature or 0),
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=float(request.top_p or 0),
        min_p=float(request.min_p or 0),
        seed=int(request.seed or 0) % 2**64,
        top_logprob_count=min(int(max(counts)), vocab_size) if counts else None,
        repetition_penalty=float(request.repetition_penalty or 1),
        prompt_length=len(request.prompt_token_ids or ()),
    )
