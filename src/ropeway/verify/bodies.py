"""Reads and compares the bodies of answers, in any dialect."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import zip_longest
from typing import Any, NamedTuple

from ropeway.verify.records import Json

# In the order in which a model writes them.
_TEXT_KEYS = (
    *("reasoning_content", "thinking", "text", "content", "response", "message", "output"),
    *("tool_calls", "function", "custom", "name", "arguments", "input"),
)
_CUT_OFF = ("length", "incomplete", "model_context_window_exceeded")
# What the model and the request decide. The rest of a body is ids, times and the cache's figures.
_COMPARED = (
    *("choices", "output", "content", "message", "response", "thinking"),
    *("logprobs", "prompt_logprobs", "prompt_token_ids", "context"),
    *("status", "stop_reason", "stop_sequence", "done_reason"),
    *("data", "embedding", "embeddings", "results"),
)
_ESSENTIAL = {*_TEXT_KEYS, "choices", "data", "embedding", "embeddings", "results"}
# A client would take these for the model's, so a record may lack them but not gain them.
_OPTIONAL = {
    *("logprobs", "prompt_logprobs", "token_ids", "prompt_token_ids"),
    *("refusal", "reasoning", "function_call", "summary"),
}
_INCIDENTAL = ("id", "call_id", "signature", "seed")
_MODELS_OWN = ("arguments", "input", "top_logprobs")
"""Any key may appear in these."""

Place = tuple[str | int, ...]


class Difference(NamedTuple):
    """One value in which two answers differ. It is None in one that lacks it."""

    place: Place
    recorded: Any
    replayed: Any

    @property
    def field(self) -> str:
        return "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in self.place)[1:]


def choices_of(answer: Json) -> list[Json]:
    """An answer that has no list of choices is its own."""
    choices = answer.get("choices", [answer])
    return [c if isinstance(c, dict) else {} for c in choices] if isinstance(choices, list) else []


def text_of(value: object) -> str:
    """All that the model wrote of a choice, less its markers."""
    if isinstance(value, list):
        return "".join(map(text_of, value))
    if not isinstance(value, dict):
        return value if isinstance(value, str) else ""
    parts = ((key, value[key]) for key in _TEXT_KEYS if key in value)
    return "".join(
        json.dumps(part, ensure_ascii=False)
        if key in _MODELS_OWN and isinstance(part, dict)
        else text_of(part)
        for key, part in parts
    )


def token_ids_of(choice: Json) -> list[int]:
    """Empty unless the request asked for them."""
    ids = choice.get("token_ids")
    return ids if isinstance(ids, list) and set(map(type, ids)) == {int} else []


def is_cut_off(answer: Json) -> bool:
    keys = ("finish_reason", "status", "stop_reason", "done_reason")
    return any(choice.get(key) in _CUT_OFF for choice in choices_of(answer) for key in keys)


def created_at(answer: Json) -> datetime | None:
    created: Any = answer.get("created", answer.get("created_at", -1))
    with suppress(TypeError, ValueError, OverflowError, OSError):
        if isinstance(created, str):
            created = datetime.fromisoformat(created).timestamp()
        return datetime.fromtimestamp(created, UTC) if 0 <= created < 2**33 else None
    return None


def output_token_count(answer: Json) -> int | None:
    keys = ("completion_tokens", "output_tokens", "eval_count")
    counts = usage if isinstance(usage := answer.get("usage"), dict) else answer
    return next((counts[key] for key in keys if isinstance(counts.get(key), int)), None)


def differences(recorded: Json, replayed: Json) -> list[Difference]:
    bodies = ({key: body.get(key) for key in _COMPARED} for body in (recorded, replayed))
    found = list(_compare((), *bodies))
    counts = output_token_count(recorded), output_token_count(replayed)
    if counts[0] is not None and counts[0] != counts[1]:
        found.append(Difference(("usage",), *counts))
    return found


def _compare(place: Place, recorded: Any, replayed: Any) -> Iterator[Difference]:
    is_models_own = any(key in _MODELS_OWN for key in place)
    if recorded == replayed or not (recorded or replayed or is_models_own):
        return
    if isinstance(recorded, dict | None) and isinstance(replayed, dict | None):
        recorded, replayed = recorded or {}, replayed or {}
        for key in replayed | recorded:
            if is_models_own or _counts(key, recorded.get(key), replayed.get(key)):
                yield from _compare((*place, key), recorded.get(key), replayed.get(key))
    elif isinstance(recorded, list | None) and isinstance(replayed, list | None):
        for index, pair in enumerate(zip_longest(recorded or (), replayed or ())):
            yield from _compare((*place, index), *pair)
    else:
        yield Difference(place, recorded, replayed)


def _counts(key: str, recorded: object, replayed: object) -> bool:
    """Whoever saves an answer may add fields or drop some, but none that the model wrote."""
    if recorded is None:
        return key in _ESSENTIAL
    if replayed is None:
        return key in _ESSENTIAL or key in _OPTIONAL
    return key not in _INCIDENTAL
