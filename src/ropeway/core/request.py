"""What a caller asks a language model for."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

from ropeway.core.errors import InvalidRequestError
from ropeway.core.priority import Priority

MAX_TOP_LOGPROBS = 20

_LARGEST_FLOAT32 = 3.4e38
_INPUT_FIELDS = ("prompt", "prompt_token_ids", "messages")
# Field: the kind of number, its least and greatest value, and those limits in words.
_NUMBER_RULES: dict[str, tuple[type, float, float, str]] = {
    "max_tokens": (Integral, 0, sys.float_info.max, "an integer, 0 or more"),
    "temperature": (Real, 0, _LARGEST_FLOAT32, "a finite number, 0 or more"),
    "top_p": (Real, 0, 1, "a number from 0 to 1"),
    "top_k": (Integral, -1, sys.float_info.max, "a positive integer, or 0 or -1 for no limit"),
    "min_p": (Real, 0, 1, "a number from 0 to 1"),
    "repetition_penalty": (Real, 1e-3, 1e3, "a number from 0.001 to 1000"),
    "seed": (Integral, -(2**63), 2**64 - 1, "an integer that fits in 64 bits"),
    "logprobs": (Integral, 0, MAX_TOP_LOGPROBS, f"an integer from 0 to {MAX_TOP_LOGPROBS}"),
    "prompt_logprobs": (Integral, 0, MAX_TOP_LOGPROBS, f"an integer from 0 to {MAX_TOP_LOGPROBS}"),
}


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One of `prompt`, `prompt_token_ids` and `messages`, and how to continue it.

    A sampling field left as None takes the model's own default. The engine validates a request
    when it receives it, so one bad row can't stop a bulk call's input from being built.
    """

    prompt: str | None = None
    _: KW_ONLY
    prompt_token_ids: Sequence[int] | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    max_tokens: int | None = None
    """Clamped to the room left in the context. 0 only reads the prompt."""
    priority: Priority = Priority.NORMAL
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each output token's logprob, with this many of the likeliest tokens."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    cache_salt: str | None = None
    """Requests share cached prefixes only if their salts are equal."""

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    def validate(self) -> None:
        """Raise `InvalidRequestError`, naming the field, if no model could serve this."""
        self._validate_input()
        for field, (kind, least, greatest, expected) in _NUMBER_RULES.items():
            value = getattr(self, field)
            if value is not None and not (_is_number(value, kind) and least <= value <= greatest):
                raise _invalid(field, f"{expected}, not {value!r:.40}")
        if not isinstance(self.priority, Priority):
            raise _invalid("priority", f"a ropeway.Priority, not {self.priority!r:.40}")
        if not isinstance(self.stop, Sequence) or not all(map(_is_text, self.stop_strings)):
            raise _invalid("stop", "a string or a list of strings, none of them empty")
        if not _is_id_list(self.stop_token_ids):
            raise _invalid("stop_token_ids", "a list of integers")
        if not isinstance(self.ignore_eos, bool):
            raise _invalid("ignore_eos", "true or false")
        if self.cache_salt is not None and not _is_text(self.cache_salt):
            raise _invalid("cache_salt", "a non-empty string")

    def _validate_input(self) -> None:
        given = [field for field in _INPUT_FIELDS if getattr(self, field) is not None]
        if len(given) != 1:
            raise InvalidRequestError(
                "A request needs exactly one of prompt, prompt_token_ids and messages.",
                given[-1] if given else "prompt",
            )
        if self.prompt is not None and not _is_text(self.prompt):
            raise _invalid("prompt", "a non-empty string of valid Unicode")
        token_ids = self.prompt_token_ids
        if token_ids is not None and not (_is_id_list(token_ids) and token_ids):
            raise _invalid("prompt_token_ids", "a non-empty list of integers")
        if self.messages is not None and not _is_message_list(self.messages):
            raise _invalid("messages", "a non-empty list of objects with a role and content")


def _invalid(field: str, expected: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} must be {expected}.", field)


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_text(value: object) -> bool:
    try:
        return isinstance(value, str) and bool(value.encode())
    except UnicodeEncodeError:  # a lone surrogate
        return False


def _is_id_list(value: object) -> bool:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        return False
    kinds = set(map(type, value))
    return bool not in kinds and all(issubclass(kind, Integral) for kind in kinds)


def _is_message_list(value: object) -> bool:
    return (
        isinstance(value, Sequence)
        and len(value) > 0
        and all(isinstance(message, Mapping) for message in value)
    )
