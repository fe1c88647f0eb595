"""Fits tools, earlier calls and their results to what a chat template can show."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from ropeway.chat.control_tokens import STAMP
from ropeway.core.reply_format import CallFormat, call_format_of

_Message = dict[str, Any]
_Tools = Sequence[Mapping[str, Any]]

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
_MISTRAL_ID_LENGTH = 9


def fit_tools(
    template: str, messages: list[_Message], tools: _Tools
) -> tuple[list[_Message], _Tools]:
    """The messages and tools to render. Each message's content must be a string.

    A template with no call format that we read gets all of it as plain text, in Hermes' format.
    The markers that this writes are stamped as control tokens.
    """
    call_format = call_format_of(template)
    if call_format is None:
        return _with_tools_described(_with_calls_as_text(messages, _AFTER_RESULTS), tools), ()
    if "tool_calls" not in template:
        return _with_calls_as_text(messages), tools
    if call_format is CallFormat.LLAMA3:
        return [single for message in messages for single in _one_call_each(message)], tools
    if call_format is not CallFormat.HERMES:
        return [_with_mistral_ids(message) for message in messages], tools
    return messages, tools


def _with_tools_described(messages: list[_Message], tools: _Tools) -> list[_Message]:
    if not tools:
        return messages
    listing = "\n".join(_json(tool.get("function", tool)) for tool in tools)
    instruction = _TOOLS_INSTRUCTION.format(tools=listing, stamp=STAMP)
    first, *others = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instruction}"}, *others]
    return [{"role": "system", "content": instruction}, *messages]


def _with_calls_as_text(messages: list[_Message], *after_results: str) -> list[_Message]:
    """Results become the user's turn. Many templates insist that the two sides alternate."""
    plain: list[_Message] = []
    texts: list[list[str]] = []
    follows_result = False
    for message, following in zip_longest(messages, messages[1:], fillvalue=_Message()):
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
    return f"{STAMP}{CallFormat.HERMES.start}\n{_json(fields)}\n{STAMP}{CallFormat.HERMES.end}"


def _one_call_each(message: _Message) -> list[_Message]:
    """Llama 3's template refuses a message with several calls."""
    return [{**message, "tool_calls": [c]} for c in message.get("tool_calls", ())] or [message]


def _with_mistral_ids(message: _Message) -> _Message:
    """Mistral's templates take only ids of nine letters and digits."""

    def shorten(call_id: object) -> str:
        return hashlib.sha256(str(call_id).encode()).hexdigest()[:_MISTRAL_ID_LENGTH]

    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**c, "id": shorten(c.get("id"))} for c in calls]}
    if message["role"] == "tool":
        return {**message, "tool_call_id": shorten(message.get("tool_call_id"))}
    return message


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
