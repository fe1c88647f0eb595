"""The request bodies of the completion routes, and the engine request that each stands for.

Types are checked here. Ranges are the engine's to check, for the library and HTTP alike.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from ropeway.core.errors import InvalidRequestError
from ropeway.core.priority import Priority
from ropeway.core.request import MAX_TOP_LOGPROBS, GenerationRequest

MAX_STOP_STRINGS = 64  # Each is looked for after every token, inside the tick.
MAX_STOP_STRING_LENGTH = 1024

_PRIORITY_OF_NAME = {priority.name.lower(): priority for priority in Priority}


def _parse_priority(value: object) -> Priority:
    if type(value) is int:  # As in vLLM, where lower goes first.
        return Priority.HIGH if value < 0 else Priority.BACKGROUND if value else Priority.NORMAL
    if isinstance(value, str) and value in _PRIORITY_OF_NAME:
        return _PRIORITY_OF_NAME[value]
    raise ValueError(f"Input should be an integer or one of {', '.join(_PRIORITY_OF_NAME)}")


def _parse_prompt(value: object) -> str | list[int]:
    match value:
        case [str() | list() as only_prompt]:
            value = only_prompt
        case [str() | list(), _, *_]:
            raise ValueError("A list of several prompts is not supported; send one per request")
    if isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int}):
        return value
    raise ValueError("Input should be a string or a list of token ids")


def _as_list(value: object) -> object:
    return ([value] if value else []) if isinstance(value, str) else value


_Count = Annotated[int, Field(ge=0)]
_StopString = Annotated[str, Field(max_length=MAX_STOP_STRING_LENGTH)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    """What both routes take."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    priority: Annotated[Priority, PlainValidator(_parse_priority)] = Priority.NORMAL
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[
        list[_StopString], Field(max_length=MAX_STOP_STRINGS), BeforeValidator(_as_list)
    ] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    prompt_logprobs: int | None = None
    cache_salt: str | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def to_request(self) -> GenerationRequest:
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError(
                "`prompt_logprobs` is not available in a stream.", "prompt_logprobs"
            )
        fields = {name: getattr(self, name) for name in _SAME_IN_ENGINE}
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        return GenerationRequest(**fields | self._route_fields())

    def _route_fields(self) -> dict[str, Any]:
        raise NotImplementedError


_SAME_IN_ENGINE = Body.model_fields.keys() & GenerationRequest.__dataclass_fields__.keys()


class CompletionBody(Body):
    prompt: Annotated[str | list[int], PlainValidator(_parse_prompt)]
    max_tokens: _Count | None = 16
    echo: bool = False
    logprobs: int | None = None

    def _route_fields(self) -> dict[str, Any]:
        is_text = isinstance(self.prompt, str)
        fields = {
            "prompt" if is_text else "prompt_token_ids": self.prompt,
            "logprobs": self.logprobs,
        }
        if self.echo and self.logprobs is not None:
            fields["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return fields


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None  # Checked where the template is applied.

    def for_template(self, field: str) -> dict[str, Any]:
        extra = {key: value for key, value in (self.model_extra or {}).items() if value is not None}
        for key in ("tool_calls", "function_call", "audio"):
            if extra.pop(key, None):
                raise InvalidRequestError(f"`{field}.{key}` is not supported.", f"{field}.{key}")
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name for it
        return {**extra, "role": role, "content": self.content}


class ChatBody(Body):
    messages: list[Message]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    def _route_fields(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return {
            "messages": [m.for_template(f"messages[{i}]") for i, m in enumerate(self.messages)],
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
