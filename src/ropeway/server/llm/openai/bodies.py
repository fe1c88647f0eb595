"""Request fields that several of OpenAI's routes share."""

from typing import Any, Literal

import orjson
from pydantic import Field

from ropeway.chat.conversation import Conversation, Json, ToolChoice
from ropeway.core.constraint import Constraint
from ropeway.core.errors import refusal
from ropeway.core.request import GenerationRequest
from ropeway.server.access import Caller
from ropeway.server.http.json_io import check_nesting
from ropeway.server.llm.bodies import Count, Items, SamplingBody, Strict
from ropeway.server.llm.message_parts import function_definition
from ropeway.server.llm.unsupported import skip_tool

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_ANY_OBJECT = Constraint(json_schema={"type": "object"})


class _StreamOptions(Strict):
    include_usage: bool | None = None


class ChoicesBody(SamplingBody):
    """What chat and text completions both take."""

    stream_options: _StreamOptions = _StreamOptions()
    n: int = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    prompt_logprobs: int | None = None
    response_format: Json | None = None
    structured_outputs: Json | None = None

    def sampling(self, caller: Caller, **fields: Any) -> GenerationRequest:
        if self.stream and self.prompt_logprobs is not None:
            raise refusal("prompt_logprobs", "is not available in a stream")
        constraint = format_constraint(self.response_format, "response_format")
        if self.structured_outputs is not None:
            if constraint:
                raise refusal("structured_outputs", "can't be combined with `response_format`")
            constraint = _structured_constraint(self.structured_outputs)
        limit = self.max_completion_tokens
        shared = {
            "n": self.n,
            "max_tokens": self.max_tokens if limit is None else limit,
            "prompt_logprobs": self.prompt_logprobs,
            "constraint": constraint,
        }
        return super().sampling(caller, **shared | fields)

    def constraint_field(self) -> str:
        """The field to blame for a grammar that does not compile."""
        if self.structured_outputs is not None:
            return "structured_outputs"
        return "response_format" if format_constraint(self.response_format, "") else "tools"


class ToolsBody(Strict):
    """What chat completions and Responses both take."""

    tools: Items[Json] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    def conversation_of(self, messages: list[Json], **fields: Any) -> Conversation:
        return Conversation(
            messages=messages,
            functions=_function_definitions(self.tools),
            tool_choice=_tool_choice(self.tool_choice, parallel=self.parallel_tool_calls),
            template_arguments=self.chat_template_kwargs,
            **fields,
        )


def format_constraint(answer_format: Json | None, field: str) -> Constraint | None:
    """Chat nests the schema under `json_schema`, and Responses does not."""
    match answer_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", "schema": dict(schema)} if schema:  # As llama.cpp takes it.
            return Constraint(json_schema=schema)
        case {"type": "json_object"}:
            return _ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return Constraint(json_schema=schema)
        case {"type": "json_schema", "schema": dict(schema)}:
            return Constraint(json_schema=schema)
    raise refusal(field, "must have the type text, json_object, or json_schema with a `schema`")


def _structured_constraint(fields: Json) -> Constraint:
    given = [(key, value) for key, value in fields.items() if value not in (None, False)]
    match given:
        case [("json", dict(schema))]:
            return Constraint(json_schema=schema)
        case [("json", str(text))]:
            try:
                parsed = orjson.loads(text)
            except orjson.JSONDecodeError as error:
                raise refusal(
                    "structured_outputs", f"has a schema that is no JSON: {error}"
                ) from None
            check_nesting(parsed, "structured_outputs")
            return _structured_constraint({"json": parsed})
        case [("json_object", True)]:
            return _ANY_OBJECT
        case [("regex" | "choice" | "grammar" as kind, value)]:
            return Constraint(**{str(kind): value})
    raise refusal(
        "structured_outputs", "must have one of json, json_object, regex, choice and grammar, alone"
    )


def _function_definitions(tools: list[Json]) -> list[Json]:
    """Chat nests each definition under `function`, and Responses does not."""
    functions = []
    for index, tool in enumerate(tools):
        field = f"tools[{index}]"
        match tool:
            case {"type": "function", "function": dict(fields)}:
                functions.append(function_definition(fields, f"{field}.function", "parameters"))
            case {"type": "function"}:
                functions.append(function_definition(tool, field, "parameters"))
            case {"type": str(kind)}:
                skip_tool(kind)
            case _:
                raise refusal(field, "must have a `type`")
    return functions


def _tool_choice(choice: object, *, parallel: bool | None) -> ToolChoice:
    match choice:
        case "none" | "auto" | "required":
            return ToolChoice(choice, None, parallel)
        case {"type": "allowed_tools", "allowed_tools": dict(nested)}:
            return _tool_choice({**nested, "type": "allowed_tools"}, parallel=parallel)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return ToolChoice(mode, list(filter(None, map(_function_name, tools))), parallel)
    if name := _function_name(choice):
        return ToolChoice("required", [name], parallel=False)
    raise refusal("tool_choice", "must be none, auto, required, a function, or allowed_tools")


def _function_name(reference: object) -> str | None:
    match reference:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
        case {"type": "function", "name": str(name)}:
            return name
    return None
