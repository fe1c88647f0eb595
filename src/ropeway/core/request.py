"""What a caller asks a language model for."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from math import inf
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

from ropeway.core.constraint import Constraint
from ropeway.core.errors import InvalidRequestError
from ropeway.core.image import PromptImage
from ropeway.core.options import Range
from ropeway.core.priority import Priority
from ropeway.core.reply_format import ReplyFormat
from ropeway.core.sampling import SAMPLING_FIELDS, SamplingParams

if TYPE_CHECKING:
    from pydantic import BaseModel

MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 128

_INPUT_FIELDS = ("prompt", "prompt_token_ids", "messages")
_CHAT_FIELDS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)
PROMPT_FIELDS = frozenset(_INPUT_FIELDS + _CHAT_FIELDS)
_SWITCHES = (
    "ignore_eos",
    "skip_special_tokens",
    "speculative",
    "continue_final_message",
    "save_pages",
)
_NAMES = ("adapter", "cache_salt", "prompt_cache_key", "page_owner", "caller")
_BIAS = Range(float, -100, 100, "a map of token ids to numbers within ±100")
_COUNT = Range(int, 0, inf, "an integer, 0 or more")
_TOP_COUNT = Range(int, 0, MAX_TOP_LOGPROBS, f"an integer from 0 to {MAX_TOP_LOGPROBS}")
NUMBER_RANGES = {
    "max_tokens": _COUNT,
    "min_tokens": _COUNT,
    "thinking_token_budget": Range(int, -1, inf, "an integer, 0 or more, or -1 for no limit"),
    "n": Range(int, 1, MAX_CHOICES, f"an integer from 1 to {MAX_CHOICES}"),
    **{name: declared.range for name, declared in SAMPLING_FIELDS.items()},
    "seed": Range(int, -(2**63), 2**64 - 1, "an integer that fits in 64 bits"),
    "logprobs": _TOP_COUNT,
    "prompt_logprobs": _TOP_COUNT,
    "prompt_cache_retention_s": Range(float, 0, 366 * 86_400, "a number of seconds, up to a year"),
}


@dataclass(frozen=True, slots=True)
class GenerationRequest(SamplingParams):
    """A request: one of `prompt`, `prompt_token_ids` and `messages`, and how to continue it.

    A sampling field left as None takes the model's own default. The engine validates a request
    when it receives it, so one bad row can't stop a bulk call's input from being built.
    """

    prompt: str | None = None
    _: KW_ONLY
    prompt_token_ids: Sequence[int] | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    """Shown to the model by its chat template."""
    tool_choice: str | Mapping[str, Any] | None = None
    """`auto`, `none`, `required` or a tool's name. A call that is demanded fits its schema."""
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    """`none` switches reasoning off. The template gets the nearest effort that it knows."""
    thinking_token_budget: int | None = None
    """A chat's thought is closed once it has this many tokens. -1 is no limit."""
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool | None = None
    """Unset, it is the opposite of `continue_final_message`."""
    continue_final_message: bool = False
    adapter: str | None = None
    """The name of one of the model's `lora` adapters. None is the base."""
    n: int = 1
    """How many answers to sample."""
    max_tokens: int | None = None
    """Clamped to the room left in the context. 0 only reads the prompt."""
    min_tokens: int = 0
    """No stop ends an answer before it has this many tokens."""
    priority: Priority = Priority.NORMAL
    logit_bias: Mapping[int, float] | None = None
    constraint: Constraint | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    """If False, special tokens appear in the text, except one that stops the request."""
    speculative: bool = True
    """If False, no tokens are drafted for this request. Its output is the same either way."""
    logprobs: int | None = None
    """Report each output token's logprob, with this many of the likeliest tokens."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    cache_salt: str | None = None
    """Requests share cached prefixes only if their salts are equal."""
    prompt_cache_key: str | None = None
    """With a key, its prompt and answer are evicted only after ordinary cached pages."""
    prompt_cache_retention_s: float = 300
    """For how long, from when it ends."""
    save_pages: bool = True
    """If False, its KV pages are never written to the state directory."""
    page_owner: str | None = None
    """The stored response that its pages on disk are deleted with. Not public API."""
    caller: str | None = None
    """Within a priority class, callers get equal shares of the batch."""

    def __post_init__(self) -> None:
        for field in ("prompt_token_ids", "stop_token_ids"):
            if to_list := getattr(getattr(self, field), "tolist", None):  # an array or a tensor
                object.__setattr__(self, field, to_list())

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    def validate(self) -> None:
        """Raise `InvalidRequestError`, naming the field, if no model could serve this."""
        given = [field for field in _INPUT_FIELDS if getattr(self, field) is not None]
        if len(given) != 1:
            raise InvalidRequestError(
                "A request needs exactly one of prompt, prompt_token_ids and messages.",
                given[-1] if given else "prompt",
            )
        if self.prompt is not None and not _is_text(self.prompt):
            raise _invalid("prompt", "a non-empty string of valid Unicode")
        token_ids = self.prompt_token_ids
        if token_ids is not None and not (is_id_list(token_ids) and token_ids):
            raise _invalid("prompt_token_ids", "a non-empty list of integers")
        if self.messages is not None and not _is_object_list(self.messages):
            raise _invalid("messages", "a non-empty list of objects with a role and content")
        self.validate_options()

    def validate_options(self) -> None:
        """The same, for a request that has no prompt yet. Not public API."""
        for field, allowed in NUMBER_RANGES.items():
            value = getattr(self, field)
            is_unset = value is None and self.__dataclass_fields__[field].default is None
            if not (is_unset or allowed.holds(value)):
                raise _invalid(field, f"{allowed.words}, not {value!r:.40}")
        if not isinstance(self.priority, Priority):
            raise _invalid("priority", f"a ropeway.Priority, not {self.priority!r:.40}")
        if not isinstance(self.stop, Sequence) or not all(map(_is_text, self.stop_strings)):
            raise _invalid("stop", "a string or a list of strings, none of them empty")
        if not is_id_list(self.stop_token_ids):
            raise _invalid("stop_token_ids", "a list of integers")
        for field in _SWITCHES:
            if not isinstance(getattr(self, field), bool):
                raise _invalid(field, "true or false")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _invalid("min_tokens", f"at most max_tokens, which is {self.max_tokens}")
        if self.logit_bias is not None and not _is_bias(self.logit_bias):
            raise _invalid("logit_bias", _BIAS.words)
        if self.constraint is not None:
            _validate_constraint(self.constraint)
            if self.min_tokens:
                raise _invalid("min_tokens", "0 with a constraint, which says when to end")
        self._validate_chat_fields()
        for field in _NAMES:
            if getattr(self, field) is not None and not _is_text(getattr(self, field)):
                raise _invalid(field, "a non-empty string")

    def _validate_chat_fields(self) -> None:
        for field in _CHAT_FIELDS:
            if self.messages is None and getattr(self, field):
                raise InvalidRequestError(f"{field} needs messages, not a plain prompt.", field)
        if self.tools and not _is_object_list(self.tools):
            raise _invalid("tools", "a list of objects")
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise _invalid("chat_template_kwargs", "an object")
        for field in ("add_generation_prompt", "parallel_tool_calls"):
            if not isinstance(getattr(self, field), bool | None):
                raise _invalid(field, "true or false")
        if self.reasoning_effort is not None and not _is_text(self.reasoning_effort):
            raise _invalid("reasoning_effort", "a string such as none, low, medium or high")
        if self.add_generation_prompt and self.continue_final_message:
            raise _invalid("add_generation_prompt", "false if continue_final_message is true")


@dataclass(frozen=True, slots=True, kw_only=True)
class PreparedRequest(GenerationRequest):
    """A request as it will run, made by one model's `RequestPipeline`.

    Its prompt is token ids, its sampling fields, limit and seed are set, and its constraint is
    compiled. An edited one, by `dataclasses.replace` or in place, is prepared again if submitted.
    """

    reply_format: ReplyFormat = dataclasses.field(default_factory=ReplyFormat)
    images: tuple[PromptImage, ...] = ()
    """In the order of their tokens in the prompt."""
    parses_reply: bool = False
    """Whether its result's `message` is parsed. A server has no need: it parses as it writes."""
    output_type: "type[BaseModel] | None" = None
    """That of its constraint, which may since have been built into a reply's grammar."""
    _seal: int | None = dataclasses.field(default=None, init=False, repr=False, compare=False)

    def sealed_by(self, key: int) -> Self:
        object.__setattr__(self, "_seal", self._digest(key))
        return self

    def is_sealed_by(self, key: int) -> bool:
        return self._seal is not None and self._seal == self._digest(key)

    def _digest(self, key: int) -> int:
        """Covers the lists and maps, which freezing does not protect."""
        ids = tuple(self.prompt_token_ids or ()), tuple(self.stop_token_ids)
        return hash((key, ids, self.stop_strings, *(self.logit_bias or {}).items()))


def _validate_constraint(constraint: object) -> None:
    if not isinstance(constraint, Constraint):
        raise _invalid("constraint", f"a ropeway.Constraint, not {constraint!r:.40}")
    schema, choice = constraint.json_schema, constraint.choice
    texts = [text for text in (constraint.regex, constraint.grammar) if text is not None]
    if len(texts) + (schema is not None) + (choice is not None) != 1:
        raise _invalid("constraint", "exactly one of json_schema, regex, choice and grammar")
    if not all(map(_is_text, texts)):
        raise _invalid("constraint", "a non-empty string, if it is a regex or a grammar")
    if not (isinstance(schema, Mapping | None) or _is_text(schema) or constraint.output_type):
        raise _invalid("constraint", "an object, its JSON or a Pydantic class, if it is a schema")
    is_list = isinstance(choice, Sequence) and not isinstance(choice, str)
    if choice is not None and not (is_list and choice and all(map(_is_text, choice))):
        raise _invalid("constraint", "a non-empty list of non-empty strings, if it is a choice")


def _invalid(field: str, expected: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} must be {expected}.", field)


def _is_text(value: object) -> bool:
    try:
        return isinstance(value, str) and bool(value.encode())
    except UnicodeEncodeError:  # a lone surrogate
        return False


def is_id_list(value: object) -> bool:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        return False
    kinds = set(map(type, value))
    return bool not in kinds and all(issubclass(kind, Integral) for kind in kinds)


def _is_bias(value: object) -> bool:
    return (
        isinstance(value, Mapping)
        and is_id_list(list(value))
        and all(map(_BIAS.holds, value.values()))
    )


def _is_object_list(value: object) -> bool:
    return (
        isinstance(value, Sequence)
        and len(value) > 0
        and all(isinstance(item, Mapping) for item in value)
    )
