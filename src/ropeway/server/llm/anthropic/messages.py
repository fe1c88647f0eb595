"""`/v1/messages` and `/v1/messages/count_tokens`: the request."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from ropeway.chat.conversation import Conversation, Json, ToolChoice, joined_text, part_text
from ropeway.core.constraint import Constraint
from ropeway.core.errors import refusal
from ropeway.server.access import Caller
from ropeway.server.errors import fields_named
from ropeway.server.llm.answer import Exchange
from ropeway.server.llm.anthropic.client_tools import CLIENT_TOOLS
from ropeway.server.llm.anthropic.writer import MessageWriter
from ropeway.server.llm.bodies import Count, Items, SamplingBody, StopStrings, Strict
from ropeway.server.llm.message_parts import function_definition, merged, tool_call
from ropeway.server.llm.unsupported import skip_tool
from ropeway.serving.served_model import ServedModel

# Claude Code opens its system prompt with this line. A hash in it changes with every request, so
# nothing after it would ever be found in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_UNSUPPORTED: Json = {"compaction": (), "container": (), "mcp_servers": ([],), "thread": ()}


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    """Whose message it is."""
    content: Any
    """A string, or a list of Anthropic's content blocks."""


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    """any requires a call, and tool a call of `name`."""
    name: str = ""
    """The tool to call."""
    disable_parallel_tool_use: bool | None = None
    """Allows at most one call."""

    def internal(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name], parallel=False)
        mode = "required" if self.type == "any" else self.type
        is_single = self.disable_parallel_tool_use
        return ToolChoice(mode, None, parallel=None if is_single is None else not is_single)


class _Thinking(Strict):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    """disabled turns reasoning off, and the others on."""
    budget_tokens: Count | None = None
    """Closes the reasoning after this many tokens."""


class _OutputConfig(Strict):
    effort: str | None = None
    """How much the model reasons. The nearest that its template knows is used."""
    format: Json | None = None
    """Holds the answer to JSON: `type` is json_schema, with a `schema`."""


class MessagesBody(SamplingBody):
    messages: Items[_Message]
    """The conversation so far."""
    system: Any = ""
    """A system message: a string, or a list of text blocks."""
    max_tokens: Count | None = None
    """Most tokens in the answer, reasoning included."""
    stop_sequences: StopStrings = Field(default_factory=list)
    """Text that ends the answer, and is left out of it."""
    tools: Items[Json] = Field(default_factory=list)
    """The tools that the model may call, as Anthropic's API declares them."""
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    """Whether it must call one."""
    thinking: _Thinking | None = None
    """For a model that reasons."""
    output_config: _OutputConfig = _OutputConfig()
    """The answer's effort and form."""
    output_format: Json | None = None
    """The older place of `output_config.format`."""
    chat_template_kwargs: Json = Field(default_factory=dict)
    """Variables for the model's chat template."""

    def conversation(self) -> Conversation:
        system = _BILLING_LINE.sub("", joined_text(self.system, "system"))
        messages = [{"role": "system", "content": system}] if system else []
        if not self.messages:
            raise refusal("messages", "must be a list of at least one message")
        for index, message in enumerate(self.messages):
            messages += _parts(message, f"messages[{index}].content")
        messages = merged(messages)
        last = messages[-1]
        effort = None
        if self.thinking:
            is_off = self.thinking.type == "disabled"
            effort = "none" if is_off else self.output_config.effort or "medium"
        return Conversation(
            messages=messages,
            functions=list(self._functions()),
            tool_choice=self.tool_choice.internal(),
            reasoning_effort=effort,
            reasons_unasked=False,
            template_arguments=self.chat_template_kwargs,
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        )

    def constraint(self) -> Constraint | None:
        match self.output_config.format or self.output_format:
            case None:
                return None
            case {"type": "json_schema", "schema": dict(schema)}:
                return Constraint(json_schema=schema)
        raise refusal("output_config.format", "must have the type json_schema, and a `schema`")

    def _functions(self) -> Iterator[Json]:
        for index, tool in enumerate(self.tools):
            if tool.get("type") in (None, "custom"):
                yield function_definition(tool, f"tools[{index}]", "input_schema")
            elif known := CLIENT_TOOLS.get(str(tool["type"])):
                yield function_definition(tool | known, f"tools[{index}]", "input_schema")
            else:
                skip_tool(str(tool["type"]))


def prepare(model: ServedModel, fields: Json, caller: Caller) -> Exchange:
    body = MessagesBody.read(fields, **_UNSUPPORTED)
    constraint = body.constraint()
    sampling = body.sampling(
        caller,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences + body.stop,
        constraint=constraint,
        thinking_token_budget=body.thinking.budget_tokens if body.thinking else None,
    )
    blamed = "output_config.format" if constraint else "tools"
    with fields_named(constraint=blamed, stop="stop_sequences"):
        request = model.prepare_chat(body.conversation(), sampling)
    return Exchange([request], MessageWriter(model, request), body.stream)


def count_tokens(model: ServedModel, fields: Json, caller: Caller) -> Json:
    conversation = MessagesBody.read(fields, **_UNSUPPORTED).conversation()
    return {"input_tokens": len(model.encode_chat(conversation, caller.salted(None)))}


def _parts(message: _Message, field: str) -> Iterator[Json]:
    """A message for each block of content. Neighbours of one role are joined later."""
    role = message.role
    if not (isinstance(message.content, list) and message.content):
        yield {"role": role, "content": joined_text(message.content, field)}
        return
    for index, block in enumerate(message.content):
        match role, block:
            case "assistant", {"type": "tool_use", "name": str(name), "input": dict(arguments)}:
                call = tool_call(block.get("id"), name, arguments, field)
                yield {"role": role, "content": "", "tool_calls": [call]}
            case "assistant", {"type": "thinking", "thinking": str(reasoning)}:
                yield {"role": role, "content": "", "reasoning_content": reasoning}
            case "assistant", {"type": "redacted_thinking"}:
                yield {"role": role, "content": ""}
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                text = joined_text(block.get("content") or "", f"{field}[{index}].content")
                text = f"Error: {text}" if block.get("is_error") else text
                yield {"role": "tool", "tool_call_id": call_id, "content": text}
            case _:
                yield {"role": role, "content": part_text(block, f"{field}[{index}]")}
