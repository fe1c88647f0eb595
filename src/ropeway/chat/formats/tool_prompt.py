"""Writes tools, calls and results into messages' text, for a template that can't show them.

It uses Hermes' format unless given another, and stamps the markers as control tokens.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from ropeway.chat.stamp import STAMP

Messages = list[dict[str, Any]]
Tools = Sequence[Mapping[str, Any]]

_TOOLS_INSTRUCTION = """\
You can call these tools:
<tools>
{tools}
</tools>
To call one, write:
{stamp}<tool_call>
{{"name": "the tool's name", "arguments": {{its arguments as JSON}}}}
{stamp}</tool_call>
Its result comes back inside {stamp}<tool_response>. Use the result to answer the user."""
# Without it, a small model that never learned tools only copies its last call.
_AFTER_RESULTS = "If this is enough, answer my question in plain words."


def with_tools_as_text(messages: Messages, tools: Tools) -> Messages:
    """Describes the tools in the system message, for a model that never learned any."""
    messages = with_calls_as_text(messages, _AFTER_RESULTS)
    if not tools:
        return messages
    listing = "\n".join(_json(tool.get("function", tool)) for tool in tools)
    instruction = _TOOLS_INSTRUCTION.format(tools=listing, stamp=STAMP)
    first, *others = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instruction}"}, *others]
    return [{"role": "system", "content": instruction}, *messages]


def with_calls_as_text(messages: Messages, *after_results: str) -> Messages:
    """Results become the user's turn. Many templates insist that the two sides alternate."""
    plain: Messages = []
    texts: list[list[str]] = []
    follows_result = False
    for message, following in zip_longest(messages, messages[1:], fillvalue=dict[str, Any]()):
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"{STAMP}<tool_response>\n{content}\n{STAMP}</tool_response>"
            if following.get("role") not in ("tool", "user"):
                content = "\n".join([content, *after_results])
        if calls := message.get("tool_calls"):
            plain.append({key: message[key] for key in message if key != "tool_calls"})
            texts.append(list(filter(None, [content, *map(_call_text, calls)])))
        elif follows_result and role in ("tool", "user"):
            texts[-1].append(content)
        else:
            plain.append({"role": "user"} if role == "tool" else message)
            texts.append([content])
        follows_result = role == "tool"
    return [{**m, "content": "\n".join(lines)} for m, lines in zip(plain, texts, strict=True)]


def with_calls_in_content(
    messages: Messages, write: Callable[[Sequence[Mapping[str, Any]]], str]
) -> Messages:
    """For a template that shows results but no calls. `write` gets names and arguments."""
    fitted = [dict(message) for message in messages]
    for message in fitted:
        if calls := message.pop("tool_calls", None):
            message["content"] += write(list(map(_fields, calls)))
    return fitted


def mended(
    tools: Tools, mend: Callable[[dict[str, Any]], dict[str, Any]], **defaults: object
) -> Tools:
    """The tools with `mend` applied to each object in them, and optional fields filled in."""
    try:
        copies = json.loads(json.dumps(tools), object_hook=mend)
    except (TypeError, ValueError, RecursionError):
        return tools  # They are not JSON, which the template will report.
    functions = (tool.get("function", tool) for tool in copies)
    filled = ({**f, **{key: f.get(key) or defaults[key] for key in defaults}} for f in functions)
    return [{"type": "function", "function": function} for function in filled]


def _call_text(call: Mapping[str, Any]) -> str:
    return f"{STAMP}<tool_call>\n{_json(_fields(call))}\n{STAMP}</tool_call>"


def _fields(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    return {"name": function.get("name"), "arguments": function.get("arguments")}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
