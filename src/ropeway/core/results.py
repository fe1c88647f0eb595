"""What a generation request gives back."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(slots=True)
class TokenLogprob:
    """The model's own log probability of a token, from before any sampling setting applies."""

    token_id: int
    logprob: float
    top: Sequence[tuple[int, float]] = ()
    """(token id, logprob) of the likeliest tokens at this position, likeliest first."""


@dataclass(slots=True)
class TokenChunk:
    """The next part of a request's output.

    `text` may lag behind `token_ids`: it is held back while it could be the start of a stop string
    or of a character.
    """

    text: str = ""
    token_ids: Sequence[int] = ()
    _: KW_ONLY
    logprobs: Sequence[TokenLogprob] | None = None
    """One for each of `token_ids`, if asked for."""
    prompt_logprobs: Sequence[TokenLogprob | None] | None = None
    """On the first chunk, if asked for: one for each prompt token, the first None."""
    finish_reason: FinishReason | None = None
    """Set on the last chunk."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts of one request."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationResult:
    """All of a request's chunks, joined."""

    request_id: str
    text: str
    token_ids: list[int]
    """Every generated token, including one that stopped the request."""
    finish_reason: FinishReason
    usage: Usage
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob | None] | None = None
