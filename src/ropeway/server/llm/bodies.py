"""The request fields that every dialect takes.

Types are checked here. Ranges are the engine's to check, for the library and HTTP alike.
"""

import uuid
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
    create_model,
)

from ropeway.core.priority import Priority
from ropeway.core.request import GenerationRequest
from ropeway.core.sampling import SAMPLING_FIELDS
from ropeway.server.access import Caller
from ropeway.server.http.json_io import validate
from ropeway.server.llm.unsupported import refuse_unsupported

MAX_STOP_STRINGS = 64  # Each is looked for after every token, inside the tick.
MAX_STOP_STRING_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_CACHE_NAME_LENGTH = 1024

_PRIORITY_OF_NAME = {priority.name.lower(): priority for priority in Priority}
_PRIORITY_OF_TIER = {
    "flex": Priority.BACKGROUND,
    **dict.fromkeys(("priority", "fast", "ultrafast"), Priority.HIGH),
}
_SECONDS_OF_RETENTION = {"in_memory": 600, "30m": 1800, "12h": 43_200, "24h": 86_400}


def _parse_priority(value: object) -> Priority:
    if type(value) is int:  # As in vLLM, where lower goes first.
        return Priority.HIGH if value < 0 else Priority.BACKGROUND if value else Priority.NORMAL
    if isinstance(value, str) and value in _PRIORITY_OF_NAME:
        return _PRIORITY_OF_NAME[value]
    raise ValueError(f"Input should be an integer or one of {', '.join(_PRIORITY_OF_NAME)}")


def requested_priority(fields: dict[str, Any]) -> Priority:
    """Of a body that has not been validated yet."""
    with suppress(ValueError):
        return _parse_priority(fields.get("priority"))
    tier = fields.get("service_tier")
    return _PRIORITY_OF_TIER.get(tier if isinstance(tier, str) else "", Priority.NORMAL)


def _with_integer_keys(value: object) -> object:
    try:
        return {int(key): bias for key, bias in value.items()} if isinstance(value, dict) else value
    except ValueError:
        raise ValueError("Its keys should be token ids") from None


def _as_list(value: object) -> object:
    return ([value] if value else []) if isinstance(value, str) else value


_Tier = Literal[
    "auto", "default", "standard_only", "scale", "flex", "priority", "fast", "ultrafast"
]
_Item = TypeVar("_Item")
_Body = TypeVar("_Body", bound=BaseModel)
Items = Annotated[list[_Item], Field(fail_fast=True)]
"""Without `fail_fast`, a million wrong items would hold the GIL while each got its own error."""
Count = Annotated[int, Field(ge=0)]
_CacheName = Annotated[str | None, Field(max_length=MAX_CACHE_NAME_LENGTH)]
_PRIORITY_SCHEMA = WithJsonSchema({"anyOf": [{"enum": [*_PRIORITY_OF_NAME]}, {"type": "integer"}]})
_STOP = {"type": "string", "maxLength": MAX_STOP_STRING_LENGTH}
_IDS = {"type": "array", "items": {"type": "integer"}}
_TEXT = {"anyOf": [{"type": "string"}, _IDS]}
TEXTS_SCHEMA = WithJsonSchema({"anyOf": [*_TEXT["anyOf"], {"type": "array", "items": _TEXT}]})
StopStrings = Annotated[
    Items[Annotated[str, Field(max_length=MAX_STOP_STRING_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(_as_list),
    WithJsonSchema(
        {"anyOf": [_STOP, {"type": "array", "items": _STOP, "maxItems": MAX_STOP_STRINGS}]}
    ),
]


class Strict(BaseModel):
    """A JSON object whose fields are never coerced. Unknown ones are kept in `model_extra`."""

    model_config = ConfigDict(strict=True, extra="allow")


class _PromptCacheOptions(Strict):
    ttl: Literal["30m", "12h"] | None = None
    """How long the conversation's KV pages are kept."""
    prewarm: bool | None = None
    """Only reads the prompt into the cache."""


def _with_sampling_fields(body: type[_Body]) -> type[_Body]:
    schema: dict[str, Any] = {
        name: (declared.range.kind | None, None if declared.in_checkpoint else declared.default)
        for name, declared in SAMPLING_FIELDS.items()
    }
    return create_model(body.__name__, __base__=body, **schema)


@_with_sampling_fields
class _SamplingParams(Strict):
    """The wire schema of `SamplingParams`."""


class SamplingBody(_SamplingParams):
    """The fields of a request for generation, besides its prompt."""

    model: str | None = None
    """A served name, or an adapter's. A server of one model needs none."""
    stream: bool = False
    """Sends the answer as it is made."""
    priority: Annotated[Priority | None, PlainValidator(_parse_priority), _PRIORITY_SCHEMA] = None
    """Its class. A higher one preempts a lower. Of integers, negative is high and positive is
    background. Unset, `service_tier` decides."""
    service_tier: _Tier = "auto"
    """flex is background. priority, fast and ultrafast are high. The rest are normal."""
    min_tokens: int = 0
    """No stop ends the answer before this many tokens."""
    logit_bias: Annotated[dict[int, float] | None, BeforeValidator(_with_integer_keys)] = None
    """For each token id, a number from -100 to 100 to add to its logit."""
    seed: int | None = None
    """With the same seed, a request gives the same tokens under any load. Unset or -1, random."""
    stop: StopStrings = []
    """Text that ends the answer, and is left out of it. Reasoning is spared."""
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_STOP_TOKEN_IDS)] = []
    """Tokens that end the answer. They count in `usage`, but are left out of the text."""
    ignore_eos: bool = False
    """Goes on past the model's end-of-text token."""
    skip_special_tokens: bool = True
    """False shows special tokens in the text."""
    speculative: bool = True
    """False turns speculative decoding off. The answer is the same."""
    store: bool = True
    """False keeps the request off the disk: no KV pages, and no stored response."""
    cache_salt: _CacheName = None
    """Requests share cached prefixes only if their salts are equal."""
    prompt_cache_key: _CacheName = None
    """Names a conversation, whose KV pages are then kept for its next turn."""
    prompt_cache_retention: Literal["in_memory", "24h"] | None = None
    """How long they are kept. in_memory is 10 minutes."""
    prompt_cache_options: _PromptCacheOptions = _PromptCacheOptions()
    """More about keeping them."""

    @classmethod
    def read(cls, fields: dict[str, Any], **neutral_values: tuple[object, ...]) -> Self:
        """The body, if it has no field that is invalid, or unsupported and not neutral."""
        body = validate(cls, fields)
        refuse_unsupported(body.model_extra, **neutral_values)
        return body

    def sampling(self, caller: Caller, **fields: Any) -> GenerationRequest:
        """A request that lacks only its prompt. `fields` are those that dialects spell apart."""
        shared = {name: getattr(self, name) for name in _SAME_IN_ENGINE}
        if self.priority is None:
            shared["priority"] = _PRIORITY_OF_TIER.get(self.service_tier, Priority.NORMAL)
        asked = list(filter(None, [self.prompt_cache_retention, self.prompt_cache_options.ttl]))
        shared["prompt_cache_key"] = self.prompt_cache_key or (uuid.uuid4().hex if asked else None)
        shared["prompt_cache_retention_s"] = max(
            _SECONDS_OF_RETENTION[name] for name in ["in_memory", *asked]
        )
        shared["save_pages"] = self.store
        if self.prompt_cache_options.prewarm:
            fields |= {"max_tokens": 0, "min_tokens": 0}
        return caller.own(GenerationRequest(**shared | fields))


def tier_of(request: GenerationRequest) -> str:
    """The `service_tier` that it is served in."""
    tiers = {Priority.BACKGROUND: "flex", Priority.NORMAL: "default"}
    return tiers.get(request.priority, "priority")


_SAME_IN_ENGINE = SamplingBody.model_fields.keys() & GenerationRequest.__dataclass_fields__.keys()
