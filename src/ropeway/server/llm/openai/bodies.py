"""Request fields that several of OpenAI's routes share."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import AliasChoices, Field

from ropeway.chat.conversation import Conversation, Json, joined_text
from ropeway.core.constraint import Constraint
from ropeway.core.errors import refusal
from ropeway.core.request import GenerationRequest
from ropeway.server.access import Caller
from ropeway.server.http.json_io import check_nesting
from ropeway.server.llm.bodies import Items, SamplingBody, Strict
from ropeway.server.llm.openai.tools import ToolSet

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
TokenLimit = Annotated[int, Field(ge=-1)]
"""As at llama.cpp, -1 is no limit."""

_ANY_OBJECT = Constraint(json_schema={"type": "object"})
_KIND_OF_CONSTRAINT = {
    "guided_json": "json",  # vLLM's older names
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",  # llama.cpp
    "grammar": "grammar",
    "regex": "regex",  # SGLang
    "ebnf": "grammar",
}
_VERBOSITY_HINTS = {"low": "Keep your answers short.", "high": "Give full, detailed answers."}


class _StreamOptions(Strict):
    include_usage: bool | None = None
    """Adds a last chunk, with `usage` and no choices."""


class ChoicesBody(SamplingBody):
    """What chat and text completions both take."""

    stream_options: _StreamOptions = _StreamOptions()
    """For a stream."""
    n: int = 1
    """How many choices to make, from 1 to 128."""
    max_tokens: TokenLimit | None = None
    """Most tokens in each choice, within the room left in the context. -1 is no limit."""
    max_completion_tokens: TokenLimit | None = None
    """The same as `max_tokens`, over which it wins."""
    n_predict: Annotated[int, Field(ge=-2)] | None = Field(
        None, validation_alias=AliasChoices("n_predict", "num_predict", "max_new_tokens")
    )
    """The same, and it wins over both. Also spelt `num_predict` and `max_new_tokens`."""
    repeat_penalty: float | None = None
    """The same as `repetition_penalty`."""
    prompt_logprobs: int | None = None
    """Scores the prompt's tokens, each with so many alternatives, up to 20. Not in a stream."""
    return_token_ids: bool = False
    """Adds the token ids of the prompt and of each choice."""
    response_format: Json | None = None
    """Holds the answer to JSON: `type` is text, json_object, or json_schema with
    `json_schema.schema`."""
    structured_outputs: Json | None = None
    """Holds the answer to one of `json` (a schema), `json_object`, `regex`, `choice` (a list of
    strings) and `grammar`."""
    guided_json: Json | str | None = None
    """The same as `structured_outputs.json`."""
    guided_regex: str | None = None
    """The same as `structured_outputs.regex`."""
    guided_choice: Items[str] | None = None
    """The same as `structured_outputs.choice`."""
    guided_grammar: str | None = None
    """The same as `structured_outputs.grammar`."""
    json_schema: Json | str | None = None
    """The same as `structured_outputs.json`."""
    grammar: str | None = None
    """The same as `structured_outputs.grammar`."""
    regex: str | None = None
    """The same as `structured_outputs.regex`."""
    ebnf: str | None = None
    """The same as `structured_outputs.grammar`."""

    def sampling(self, caller: Caller, **fields: Any) -> GenerationRequest:
        if self.stream and self.prompt_logprobs is not None:
            raise refusal("prompt_logprobs", "is not available in a stream")
        shared: Json = {
            "n": self.n,
            "max_tokens": self._token_limit(),
            "prompt_logprobs": self.prompt_logprobs,
            "constraint": self._constraint(),
        }
        if self.repeat_penalty is not None and "repetition_penalty" not in self.model_fields_set:
            shared["repetition_penalty"] = self.repeat_penalty
        return super().sampling(caller, **shared | fields)

    def constraint_field(self) -> str:
        """The field to blame for a grammar that does not compile."""
        return next(iter(self._constraining_fields()), "tools")

    def _token_limit(self) -> int | None:
        """The first limit that is given. Even -1 takes the place of a route's default."""
        names = ("n_predict", "max_completion_tokens", "max_tokens")
        limits = [getattr(self, name) for name in names if name in self.model_fields_set]
        return next((limit for limit in limits if limit >= 0), None) if limits else self.max_tokens

    def _constraining_fields(self) -> list[str]:
        is_text = self.response_format is None or self.response_format.get("type") == "text"
        names = [] if is_text else ["response_format"]
        others = ("structured_outputs", *_KIND_OF_CONSTRAINT)
        return names + [name for name in others if getattr(self, name) not in (None, "")]

    def _constraint(self) -> Constraint | None:
        match self._constraining_fields():
            case [first, second, *_]:
                raise refusal(second, f"can't be combined with `{first}`")
            case [name] if name != "response_format":
                value, kind = getattr(self, name), _KIND_OF_CONSTRAINT.get(name)
                return _structured_constraint({kind: value} if kind else value, name)
        return format_constraint(self.response_format, "response_format")


class ToolsBody(Strict):
    """What chat completions and Responses both take."""

    tools: Items[Json] = Field(default_factory=list)
    """The tools that the model may call, as OpenAI's API declares them."""
    tool_choice: Any = "auto"
    """auto, none, required, or an object that names the tools to call."""
    parallel_tool_calls: bool | None = None
    """False allows at most one call."""
    chat_template_kwargs: Json = Field(default_factory=dict)
    """Variables for the model's chat template."""
    thinking_token_budget: int | None = Field(  # vLLM's, then llama.cpp's, and Qwen's own service's
        None,
        validation_alias=AliasChoices(
            "thinking_token_budget", "thinking_budget_tokens", "thinking_budget"
        ),
    )
    """Closes the model's reasoning after this many tokens."""

    def conversation_of(
        self, messages: list[Json], tools: ToolSet, verbosity: Verbosity | None, **fields: Any
    ) -> Conversation:
        if messages and (hint := _VERBOSITY_HINTS.get(verbosity or "")):
            first, *others = messages
            if first["role"] == "system":
                text = joined_text(first["content"], "messages[0].content")
                messages = [{**first, "content": f"{text}\n\n{hint}"}, *others]
            else:
                messages = [{"role": "system", "content": hint}, *messages]
        loaded = tools.loaded_functions
        return Conversation(
            messages=messages,
            functions=tools.functions + loaded,
            described_in_messages={function["name"] for function in loaded},
            tool_choice=tools.choice(self.tool_choice, parallel=self.parallel_tool_calls),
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
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as nested}:
            return Constraint(json_schema=schema, strict=nested.get("strict") is True)
        case {"type": "json_schema", "schema": dict(schema)}:
            return Constraint(json_schema=schema, strict=answer_format.get("strict") is True)
    raise refusal(field, "must have the type text, json_object, or json_schema with a `schema`")


def _structured_constraint(fields: Json, field: str) -> Constraint:
    given = [(key, value) for key, value in fields.items() if value not in (None, False)]
    match given:
        case [("json", dict(schema))]:
            return Constraint(json_schema=schema)
        case [("json", str(text))]:
            try:
                parsed = orjson.loads(text)
            except orjson.JSONDecodeError as error:
                raise refusal(field, f"has a schema that is no JSON: {error}") from None
            check_nesting(parsed, field)
            return _structured_constraint({"json": parsed}, field)
        case [("json_object", True)]:
            return _ANY_OBJECT
        case [("regex" | "choice" | "grammar" as kind, value)]:
            return Constraint(**{str(kind): value})
    raise refusal(field, "must have one of json, json_object, regex, choice and grammar, alone")
