"""What a generation request gives back."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from pydantic import BaseModel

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
    index: int = 0
    """Which of the request's `n` choices this continues."""
    logprobs: Sequence[TokenLogprob] | None = None
    """One for each of `token_ids`, if asked for."""
    prompt_logprobs: Sequence[TokenLogprob | None] | None = None
    """On each choice's first chunk, if asked for: one for each prompt token, the first None."""
    finish_reason: FinishReason | None = None
    """Set on each choice's last chunk."""
    system_fingerprint: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts of one request: its prompt once, and the output of all its choices."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class ToolCall:
    """One call in a reply. A `tool` message answers it, with its `id` as `tool_call_id`."""

    name: str
    arguments: str
    """JSON as the model wrote it, so it may be broken or cut short."""
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex}", compare=False)

    def to_dict(self) -> dict[str, Any]:
        """As chat templates take it. Arguments that are no JSON stay text."""
        try:
            arguments = json.loads(self.arguments)
        except ValueError:
            arguments = self.arguments
        function = {"name": self.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Message:
    """A reply without its markers. After a plain prompt, `content` is all of the text."""

    content: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    output_type: "type[BaseModel] | None" = field(default=None, repr=False, compare=False)

    @property
    def parsed(self) -> Any:
        """`content` as the constraint's Pydantic class, or else as JSON. Raises `ValueError`."""
        if self.output_type:
            return self.output_type.model_validate_json(self.content)
        return json.loads(self.content)

    def to_dict(self) -> dict[str, Any]:
        """The assistant's turn, for the `messages` of the next request."""
        calls = [call.to_dict() for call in self.tool_calls]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        said = {name: part for name, part in parts.items() if part}
        return {"role": "assistant", "content": self.content, **said}


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    """One of a request's `n` answers: its chunks, joined."""

    index: int
    text: str
    message: Message
    token_ids: list[int]
    """Every generated token, including one that stopped the answer."""
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None = None
    stop_string: str | None = None
    """The stop string that ended it, if one did."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationResult:
    """How a request ended. Its properties are those of choice 0."""

    request_id: str
    choices: list[Choice]
    usage: Usage
    prompt_logprobs: list[TokenLogprob | None] | None = None
    system_fingerprint: str | None = None
    """Where it is equal, an equal request with this `seed` gets an equal answer."""
    seed: int | None = None
    """The one that it was sampled with, given or drawn. None if it was greedy."""

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def message(self) -> Message:
        return self.choices[0].message

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def logprobs(self) -> list[TokenLogprob] | None:
        return self.choices[0].logprobs
