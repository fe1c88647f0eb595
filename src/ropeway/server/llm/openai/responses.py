"""`/v1/responses`: the request."""

import uuid
from dataclasses import replace
from typing import Any

from pydantic import Field

from ropeway.chat.conversation import Conversation, Json
from ropeway.core.errors import refusal
from ropeway.server.access import Caller
from ropeway.server.errors import fields_named
from ropeway.server.http.json_io import validate
from ropeway.server.llm.answer import Exchange
from ropeway.server.llm.bodies import Count, Items, SamplingBody, Strict, tier_of
from ropeway.server.llm.message_parts import merged
from ropeway.server.llm.openai.bodies import (
    ReasoningEffort,
    ToolsBody,
    Verbosity,
    format_constraint,
)
from ropeway.server.llm.openai.response_items import message_of
from ropeway.server.llm.openai.response_writer import ResponseWriter
from ropeway.server.llm.openai.stored_responses import dereferenced, history
from ropeway.server.llm.openai.tools import ToolSet
from ropeway.serving.response_store import StoredResponse
from ropeway.serving.served_model import ServedModel


class _Reasoning(Strict):
    effort: ReasoningEffort | None = None
    """How much the model reasons. The nearest that its template knows is used."""


class _Update(Strict):
    reasoning: _Reasoning = _Reasoning()


class _Text(Strict):
    format: Json | None = None
    """Holds the answer to JSON: `type` is text, json_object, or json_schema with a `schema`."""
    verbosity: Verbosity | None = None
    """low and high add a sentence to the system message."""


class ResponsesBody(SamplingBody, ToolsBody):
    input: Any = None
    """A user's message, or a list of items."""
    previous_response_id: str | None = None
    """A stored response, whose conversation this one continues."""
    instructions: str | None = None
    """A system message, for this response alone."""
    max_output_tokens: Count | None = None
    """Most tokens in the answer, reasoning included."""
    reasoning: _Reasoning = _Reasoning()
    """For a model that reasons."""
    text: _Text = _Text()
    """The answer's form."""
    include: Items[str] = Field(default_factory=list)
    """reasoning.encrypted_content adds the reasoning in a form that can be sent back."""
    metadata: dict[str, str] = Field(default_factory=dict)
    """Kept with the response, and sent back."""

    def items(self, model: ServedModel, caller: Caller) -> tuple[list[object], list[object]]:
        """Those of the earlier turns, and this request's own."""
        earlier = history(model, self.previous_response_id, caller)
        if type(self.input) is str:
            return earlier, [{"role": "user", "content": self.input}]
        if not (isinstance(self.input, list | None) and (self.input or earlier)):
            raise refusal("input", "must be a string or a list of at least one item")
        return earlier, dereferenced(model, self.input or [], caller)

    def conversation(
        self, earlier: list[object], items: list[object], tools: ToolSet
    ) -> Conversation:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        effort = self.reasoning.effort
        fields = ["previous_response_id"] * len(earlier)
        fields += (f"input[{index}]" for index in range(len(items)))
        for item, field in zip(earlier + items, fields, strict=True):
            match item:
                case {"type": "configuration_update", "reasoning": reasoning}:
                    effort = validate(_Update, {"reasoning": reasoning}).reasoning.effort or effort
                case {"type": "configuration_update"}:
                    pass
                case _:
                    messages.append(message_of(item, field, tools))
        return self.conversation_of(
            merged(messages), tools, self.text.verbosity, reasoning_effort=effort
        )

    def echoed_fields(self, tools: ToolSet) -> Json:
        """The settings that a response repeats. Skipped tools are not among them."""
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "previous_response_id": self.previous_response_id,
            "prompt_cache_key": self.prompt_cache_key,
            "prompt_cache_retention": self.prompt_cache_retention,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {
                "format": self.text.format or {"type": "text"},
                "verbosity": self.text.verbosity or "medium",
            },
            "tool_choice": self.tool_choice,
            "tools": tools.callable,
            "truncation": "disabled",
        }


def prepare(model: ServedModel, fields: Json, caller: Caller) -> Exchange:
    body = ResponsesBody.read(fields, background=(False,), conversation=(), prompt=())
    if "message.output_text.logprobs" in body.include:
        raise refusal("include", "asks for logprobs, which only the completion routes give")
    constraint = format_constraint(body.text.format, "text.format")
    sampling = body.sampling(
        caller,
        max_tokens=body.max_output_tokens,
        constraint=constraint,
        thinking_token_budget=body.thinking_token_budget,
    )
    response_id = f"resp_{uuid.uuid4().hex}"
    store = model.responses if body.store else None
    if store:  # Its pages may go to disk only where deleting it will find them.
        owner = store.page_owner(caller.id, response_id)
        sampling = replace(sampling, save_pages=owner is not None, page_owner=owner)
    if store and not body.prompt_cache_key:
        sampling = replace(sampling, prompt_cache_key=response_id)
        if body.previous_response_id:
            model.backend.link_prompt_cache(response_id, body.previous_response_id)
    earlier, items = body.items(model, caller)
    tools = ToolSet(body.tools)
    conversation = body.conversation(earlier, items, tools)
    blamed = "text.format" if constraint else "tools"
    with fields_named(messages="input", constraint=blamed):
        request = model.prepare_chat(conversation, sampling)
    settings = body.echoed_fields(tools) | {
        "id": response_id,
        "model": model.name,
        "service_tier": tier_of(request),
        "store": store is not None,
        "parallel_tool_calls": request.reply_format.parallel_calls,
        "temperature": request.temperature,
        "top_p": request.top_p,
    }

    def save(response: Json) -> None:
        if store:
            stored = StoredResponse(response=response, input=items, cache_salt=body.cache_salt)
            store.put(caller.id, stored, earlier)

    writer = ResponseWriter(
        settings,
        model,
        request.reply_format,
        tools,
        on_finished=save,
        packs_reasoning="reasoning.encrypted_content" in body.include,
    )
    return Exchange([request], writer, body.stream, ending_blocks=store is not None)


def count_tokens(model: ServedModel, fields: Json, caller: Caller) -> Json:
    body = ResponsesBody.read(fields, conversation=())
    with fields_named(messages="input"):
        conversation = body.conversation(*body.items(model, caller), ToolSet(body.tools))
        token_ids = model.encode_chat(conversation, caller.salted(None))
    return {"object": "response.input_tokens", "input_tokens": len(token_ids)}
