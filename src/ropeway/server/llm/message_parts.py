"""The parts of a `Conversation`, read from the shapes that dialects share."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

import orjson

from ropeway.chat.conversation import Json, joined_messages
from ropeway.core.errors import refusal
from ropeway.server.http.json_io import check_nesting


def function_definition(fields: Mapping[str, Any], field: str, schema_key: str) -> Json:
    name, schema = fields.get("name"), fields.get(schema_key)
    if not (isinstance(name, str) and name) or any(c in '"\\[]' or c.isspace() for c in name):
        raise refusal(f"{field}.name", "must be a name without spaces, quotes or brackets")
    if not isinstance(schema, dict | None) or (schema or {}).get("type", "object") != "object":
        raise refusal(f"{field}.{schema_key}", "must be the JSON schema of an object")
    # The client's order is kept, because templates print the definition as it is.
    kept = {"name": "name", "description": "description", schema_key: "parameters"}
    kept["strict"] = "strict"
    return {kept[key]: value for key, value in fields.items() if key in kept and value is not None}


def tool_call(call_id: object, name: str, arguments: object, field: str) -> Json:
    """Templates take arguments as an object. Those of a call that broke off stay a string."""
    if isinstance(arguments, str):
        with suppress(orjson.JSONDecodeError):
            arguments = orjson.loads(arguments or "{}")
        check_nesting(arguments, field)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def merged(messages: Iterable[Json]) -> list[Json]:
    """Joins neighbouring messages of one role, since templates expect turns."""
    turns: list[Json] = []
    for role, group in groupby(messages, itemgetter("role")):
        run = list(group)
        turns += run if role == "tool" else [joined_messages(run)]
    return turns
