"""Writes tools, calls and results into messages' text, for a template that can't show them.

It uses Hermes' format, and stamps the markers as control tokens.
"""

import json
from collections.abc import Mapping, Sequence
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
            plain.append({"role": role})
            texts.append(list(filter(None, [content, *map(_call_text, calls)])))
        elif follows_result and role in ("tool", "user"):
            texts[-1].append(content)
        else:
            plain.append({"role": "user"} if role == "tool" else message)
            texts.append([content])
        follows_result = role == "tool"
    return [{**m, "content": "\n".join(lines)} for m, lines in zip(plain, texts, strict=True)]


def _call_text(call: Mapping[str, Any]) -> str:
    function = call.get("function", call)
    fields = {"name": function.get("name"), "arguments": function.get("arguments")}
    return f"{STAMP}<tool_call>\n{_json(fields)}\n{STAMP}</tool_call>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
