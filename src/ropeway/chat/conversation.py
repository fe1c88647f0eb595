"""The one form that a chat takes, whichever dialect it came in."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from ropeway.chat.images import image_part_text, is_image_part, joined_parts
from ropeway.core.errors import refusal
from ropeway.core.request import GenerationRequest

Json = dict[str, Any]

THINKING_SWITCHES = ("enable_thinking", "thinking")  # Templates spell it in both ways.
# Anthropic's blocks for the work of tools that it runs itself, and for changes to the tools.
_RECORDS = ("_tool_use", "_tool_result", "tool_addition", "tool_removal", "mcp_tool_listing")
_BOOKKEEPING = {"type", "id", "status", "cache_control"}


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """Whether a reply may or must call tools, and which."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None
    """The tools that may be called. None is all."""
    parallel: bool | None = None
    """Whether a reply may make several calls. None leaves that to the server."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """Messages, the tools on offer, and how the template is to show them."""

    messages: Sequence[Mapping[str, Any]]
    """As chat templates take them."""
    functions: list[Json] = field(default_factory=list)
    """Each has a `name`, and may have `description`, `parameters` and `strict`."""
    described_in_messages: Collection[str] = ()
    """The names of functions that came later. Listing them at the top would defeat the cache."""
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reasoning_effort: str | None = None
    """`none` switches reasoning off, and any other value on."""
    reasons_unasked: bool = True
    """False switches reasoning off where neither the request nor the server speaks of it."""
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    default_arguments: Mapping[str, Any] = field(default_factory=dict)
    """The server's, which `reasoning_effort` and `template_arguments` override."""
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    verbatim_tools: Sequence[Mapping[str, Any]] | None = None
    """The library's tools, even if there are none. They go to the template as they are, and nothing
    is added to the prompt, the constraint or the text for the sake of thoughts and calls."""

    @classmethod
    def of_request(cls, request: GenerationRequest) -> Self:
        """The library's dialect. It is verbatim unless it asks for calls or thoughts of a kind."""
        tools = request.tools or ()
        defined = (tool.get("function", tool) for tool in tools)
        functions = {
            name: dict(function)
            for function in defined
            if isinstance(function, Mapping) and isinstance(name := function.get("name"), str)
        }
        choice = _tool_choice(request.tool_choice, request.parallel_tool_calls)
        settings = (
            request.tool_choice,
            request.parallel_tool_calls,
            request.reasoning_effort,
            request.thinking_token_budget,
            request.constraint and request.constraint.output_type,
        )
        is_strict = any(function.get("strict") for function in functions.values())
        is_verbatim = not is_strict and all(setting is None for setting in settings)
        return cls(
            messages=request.messages or (),
            functions=list(functions.values()),
            tool_choice=choice,
            reasoning_effort=request.reasoning_effort,
            template_arguments=request.chat_template_kwargs or {},
            continue_final_message=request.continue_final_message,
            add_generation_prompt=request.add_generation_prompt is not False,
            verbatim_tools=tools if is_verbatim else None,
        )

    @property
    def is_verbatim(self) -> bool:
        return self.verbatim_tools is not None

    def arguments(self) -> Json:
        """The template's variables, besides messages and tools."""
        arguments: Json = {} if self.reasons_unasked else dict.fromkeys(THINKING_SWITCHES, False)
        arguments |= self.default_arguments
        if (effort := self.reasoning_effort) is not None:
            arguments |= dict.fromkeys(THINKING_SWITCHES, effort != "none")
            arguments["reasoning_effort"] = effort
        return {**arguments, **self.template_arguments}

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


def _tool_choice(choice: object, parallel: bool | None) -> ToolChoice:
    match choice:
        case None:
            return ToolChoice("auto", None, parallel)
        case "none" | "auto" | "required":
            return ToolChoice(choice, None, parallel)
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            return ToolChoice("required", [name], parallel=False)
    raise refusal("tool_choice", "must be none, auto, required or the name of a tool")


def plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[Json]:
    """Copies of the messages, each with its content as one string."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise refusal("messages", "must be a list of at least one message")
    return [_plain_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _plain_message(message: object, field: str) -> Json:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise refusal(field, "must be an object with a `role`")
    calls = message.get("tool_calls") or ()
    if not (isinstance(calls, list | tuple) and all(map(_is_call, calls))):
        raise refusal(f"{field}.tool_calls", "must be a list of objects, each with a `function`")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    return {**message, "content": joined_text(content, f"{field}.content")}


def _is_call(call: object) -> bool:
    return isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping)


def joined_messages(messages: Sequence[Json]) -> Json:
    """One message, in the first one's role, with the texts and calls of all."""
    joined = {key: value for message in reversed(messages) for key, value in message.items()}
    for key in ("content", "reasoning_content", "reasoning", "thinking"):
        if texts := [text for m in messages if (text := m.get(key)) and isinstance(text, str)]:
            joined[key] = joined_parts(texts, "\n\n")
    if calls := [call for message in messages for call in message.get("tool_calls") or ()]:
        joined["tool_calls"] = calls
    return joined


def as_text(record: Mapping[str, Any]) -> str:
    """A block or an item that templates have no form for: its type, and what it says as JSON."""

    def said(value: object) -> object:
        if isinstance(value, dict):
            return {k: said(v) for k, v in value.items() if not k.startswith("encrypted_")}
        return list(map(said, value)) if isinstance(value, list) else value

    fields = {k: v for k, v in record.items() if k not in _BOOKKEEPING and v is not None}
    return f"[{record['type']}] {json.dumps(said(fields), ensure_ascii=False)}"


def joined_text(content: object, field: str, text_types: Sequence[str] = ("text",)) -> str:
    """The text of a string, or of a list of parts. Images are in it: see `images`."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise refusal(field, "must be a string or a list of parts")
    return joined_parts(
        part_text(part, f"{field}[{i}]", text_types) for i, part in enumerate(content)
    )


def part_text(part: Any, field: str, text_types: Sequence[str] = ("text",)) -> str:
    """The text of one part of a message, in any dialect."""
    match part:
        case {"type": str(kind), "text": str(text)} if kind in text_types:
            return text
        case _ if is_image_part(part):
            return image_part_text(part, field)
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _lines(part.get("title"), part.get("context"), text)
        case {"type": "document", "source": {"type": "content", "content": parts}}:
            text = joined_text(parts, f"{field}.source.content")
            return _lines(part.get("title"), part.get("context"), text)
        case {"type": "search_result", "content": parts}:
            text = joined_text(parts, f"{field}.content")
            return _lines(part.get("title"), part.get("source"), text)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} can be called."
        case {"type": "compaction", "content": str(summary)}:
            return summary
        case {"type": str(kind)} if kind.endswith(_RECORDS):
            return as_text(part)
        case {"type": str(kind)} if kind not in text_types:
            raise refusal(field, f"has the type {kind[:80]!r}, but only text and images are read")
    raise refusal(field, "is not a well-formed part of a message")


def _lines(*texts: object) -> str:
    return "\n".join(text for text in texts if isinstance(text, str))
