"""`keep_alive`, and the request with no prompt, which only loads or unloads its model."""

import math
import re
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import orjson
from starlette.requests import Request
from starlette.responses import Response

from ropeway.core.errors import refusal
from ropeway.core.priority import Priority

if TYPE_CHECKING:
    from ropeway.serving.registry import ModelRegistry

_SECONDS_OF_UNIT = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_TERM = re.compile(f"({_NUMBER})({'|'.join(_SECONDS_OF_UNIT)})")
_DURATION = re.compile(f"[-+]?(?:{_NUMBER}|(?:{_TERM.pattern})+)")
_LONGEST_DURATION = 64  # Characters.

# For each route, the field that holds its prompt, and an answer with nothing in it.
_PROMPT_AND_SILENCE: dict[str, tuple[str, dict[str, Any]]] = {
    "/api/chat": ("messages", {"message": {"role": "assistant", "content": ""}}),
    "/api/generate": ("prompt", {"response": ""}),
}


def keep_alive_s(fields: dict[str, Any]) -> float | None:
    """From seconds, or a duration as Go spells it, such as 1h30m. A negative one is for ever."""
    if (value := fields.get("keep_alive")) is None:
        return None
    if isinstance(value, str) and len(value) <= _LONGEST_DURATION and _DURATION.fullmatch(value):
        terms = _TERM.findall(value) or [(value.lstrip("+-"), "s")]
        seconds = sum(float(number) * _SECONDS_OF_UNIT[unit] for number, unit in terms)
        value = -seconds if value.startswith("-") else seconds
    if type(value) not in (int, float):
        raise refusal("keep_alive", 'must be a number of seconds, or a duration such as "5m"')
    return math.inf if value < 0 else float(value)


async def load_or_unload(
    request: Request, registry: "ModelRegistry", fields: dict[str, Any]
) -> Response | None:
    """None for a request that has a prompt."""
    from ropeway.server.llm.leases import Demand, lease_for, model_name

    name, seconds = model_name(fields), keep_alive_s(fields)
    prompt, silence = _PROMPT_AND_SILENCE.get(request.scope["path"], (None, {}))
    if prompt is None or fields.get(prompt) not in (None, "", []) or fields.get("images"):
        return None
    if seconds == 0:
        registry.unload_when_idle(name)
    else:
        with await lease_for(request, registry, Demand(name, Priority.NORMAL, seconds)):
            pass
    head = {"model": name or registry.find(name).name, "created_at": datetime.now(UTC)}
    ending = {"done": True, "done_reason": "unload" if seconds == 0 else "load"}
    return Response(orjson.dumps(head | silence | ending) + b"\n", media_type="application/json")
