"""The one form that a chat takes, whichever dialect it came in."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal

import orjson

from ropeway.server.errors import refusal
from ropeway.server.http.json_io import check_nesting

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None
    """The tools that may be called. None is all."""
    parallel: bool | None = None
    """Whether a reply may make several calls. None leaves that to the server."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    messages: list[Json]
    """As chat templates take them."""
    functions: list[Json] = field(default_factory=list)
    """Each has a `name`, and may have `description`, `parameters` and `strict`."""
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reasoning_effort: str | None = None
    """`none` switches reasoning off, and any other value on."""
    reasons_unasked: bool = True
    """False switches reasoning off where neither the request nor the server speaks of it."""
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def offered_functions(self) -> list[Json]:
        """Those that the model is told of, and may call."""
        choice = self.tool_choice
        if choice.mode == "none":
            return []
        by_name = {function["name"]: function for function in self.functions}
        if len(by_name) < len(self.functions):
            raise refusal("tools", "has two tools of the same name")
        for name in choice.names or ():
            if name not in by_name:
                raise refusal(
                    "tool_choice", f"names {name[:80]!r}, which is no function in `tools`"
                )
        names = set(by_name if choice.names is None else choice.names)
        offered = [function for function in self.functions if function["name"] in names]
        if choice.mode == "required" and not offered:
            raise refusal("tool_choice", "demands a call, but `tools` has no function to call")
        return offered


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


def joined_text(content: object, field: str, text_types: Sequence[str] = ("text",)) -> str:
    """The text of a string, or of a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise refusal(field, "must be a string or a list of text parts")
    return "\n".join(part_text(part, f"{field}[{i}]", text_types) for i, part in enumerate(content))


def part_text(part: object, field: str, text_types: Sequence[str] = ("text",)) -> str:
    match part:
        case {"type": str(kind), "text": str(text)} if kind in text_types:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}, **rest}:
            lines = (rest.get("title"), rest.get("context"), text)
            return "\n".join(line for line in lines if isinstance(line, str))
        case {"type": str(kind)} if kind not in text_types:
            raise refusal(field, f"has the type {kind[:80]!r}, but this model reads only text")
    raise refusal(field, "is not a well-formed part of a message")


def merged(messages: Iterable[Json]) -> list[Json]:
    """Joins neighbouring messages of one role, since templates expect turns."""
    turns = []
    for role, group in groupby(messages, itemgetter("role")):
        run = list(group)
        if role == "tool":
            turns += run
            continue
        turn = {"role": role, "content": ""}
        for key in ("content", "reasoning_content"):
            if text := "\n\n".join(filter(None, (message.get(key) for message in run))):
                turn[key] = text
        if calls := [call for message in run for call in message.get("tool_calls", ())]:
            turn["tool_calls"] = calls
        turns.append(turn)
    return turns
