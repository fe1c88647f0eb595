"""`/v1/chat/completions`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, model_validator

from ropeway.chat.conversation import Conversation, Json
from ropeway.chat.formats.reader import Block
from ropeway.chat.reply_parser import ReplyParser
from ropeway.core.errors import refusal
from ropeway.core.request import MAX_TOP_LOGPROBS, PreparedRequest
from ropeway.core.results import GenerationResult, TokenChunk
from ropeway.server.access import Caller
from ropeway.server.errors import fields_named
from ropeway.server.llm.answer import Exchange
from ropeway.server.llm.bodies import Count, Items, Strict
from ropeway.server.llm.message_parts import tool_call
from ropeway.server.llm.openai.bodies import ChoicesBody, ReasoningEffort, ToolsBody, Verbosity
from ropeway.server.llm.openai.logprobs import chat_logprobs, prompt_logprobs
from ropeway.server.llm.openai.tools import ToolSet, custom_input
from ropeway.server.llm.openai.writers import ChoicesWriter
from ropeway.server.llm.unsupported import skip_tool
from ropeway.serving.served_model import ServedModel

_KEY_OF_KIND = {"text": "content", "reasoning": "reasoning_content"}
_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}


class _CalledFunction(Strict):
    name: str
    """The function's name."""
    arguments: str | Json | None = None
    """Its arguments."""


class _CustomCall(Strict):
    name: str
    """The tool's name."""
    input: str = ""
    """The text that it was given."""


class _ToolCall(Strict):
    id: str | None = None
    """What its result gives as `tool_call_id`."""
    function: _CalledFunction | None = None
    """For a function."""
    custom: _CustomCall | None = None
    """For a custom tool."""

    def for_template(self, field: str) -> Json:
        if self.custom:
            return tool_call(self.id, self.custom.name, {"input": self.custom.input}, field)
        if not self.function:
            raise refusal(f"{field}.function", "is required")
        return tool_call(self.id, self.function.name, self.function.arguments or "", field)


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    """developer is read as system, and function as tool."""
    content: Any = None
    """A string, or a list of `text` and `image_url` parts."""
    tool_calls: Items[_ToolCall] | None = None
    """The calls that the assistant made."""
    function_call: _CalledFunction | None = None
    """The older form of one call."""

    def for_template(self, field: str) -> Json:
        message = {key: v for key, v in (self.model_extra or {}).items() if v is not None}
        if message.pop("audio", None):
            raise refusal(f"{field}.audio", "is not supported")
        for key in ("reasoning", "thinking"):  # vLLM's newer name, and Ollama's
            if key in message:
                message.setdefault("reasoning_content", message[key])
        calls = [_ToolCall(function=self.function_call)] if self.function_call else self.tool_calls
        if calls:
            message["tool_calls"] = [
                call.for_template(f"{field}.tool_calls[{i}]") for i, call in enumerate(calls)
            ]
        role = _TEMPLATE_ROLES.get(self.role, self.role)
        content = self.content
        if content is None and role in ("assistant", "tool"):
            content = message.get("refusal", "")
        return {**message, "role": role, "content": content}


class _Reasoning(Strict):
    """OpenRouter's `reasoning`, and DeepSeek's `thinking`."""

    effort: ReasoningEffort | None = None
    """How much the model reasons. The nearest that its template knows is used."""
    enabled: bool | None = None
    """Turns reasoning on or off."""
    type: str | None = None
    """disabled turns it off, and anything else on."""
    max_tokens: Count | None = Field(
        default=None, validation_alias=AliasChoices("max_tokens", "budget_tokens")
    )
    """Closes it after this many tokens. Also spelt `budget_tokens`."""

    @model_validator(mode="before")
    @classmethod
    def _of_short_form(cls, value: object) -> object:
        if isinstance(value, bool):
            return {"enabled": value}
        return {"effort": value} if isinstance(value, str) else value

    @property
    def is_on(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


class ChatBody(ChoicesBody, ToolsBody):
    messages: Items[_Message]
    """The conversation so far."""
    logprobs: bool = False
    """Gives each token's log probability, from before any sampling setting."""
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    """With `logprobs`, how many alternatives to list for each token."""
    web_search_options: Json | None = None
    """Passed over: the server does not search."""
    reasoning_effort: ReasoningEffort | None = None
    """How much the model reasons. The nearest that its template knows is used."""
    think: bool | ReasoningEffort | None = Field(  # Ollama's, and that of Qwen's own service
        None, validation_alias=AliasChoices("think", "enable_thinking")
    )
    """The same as `reasoning_effort`. True is medium. Also spelt `enable_thinking`."""
    reasoning: _Reasoning = Field(
        _Reasoning(), validation_alias=AliasChoices("reasoning", "thinking")
    )
    """The same, with a budget. Also spelt `thinking`."""
    verbosity: Verbosity | None = None
    """low and high add a sentence to the system message."""
    continue_final_message: bool = False
    """Continues the last message, in place of a new turn."""
    add_generation_prompt: bool | None = None
    """Opens the assistant's turn, unless the last message is continued."""

    @cached_property
    def tool_set(self) -> ToolSet:
        return ToolSet(self.tools)

    def conversation(self) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise refusal("add_generation_prompt", "must be false with `continue_final_message`")
        if self.web_search_options is not None:
            skip_tool("web_search")
        return self.conversation_of(
            [m.for_template(f"messages[{i}]") for i, m in enumerate(self.messages)],
            self.tool_set,
            self.verbosity,
            reasoning_effort=self._effort(),
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt is not False,
        )

    def _effort(self) -> str | None:
        asked = self.reasoning_effort, self.think, self.reasoning.effort, self.reasoning.is_on
        effort = next((each for each in asked if each is not None), None)
        return ("medium" if effort else "none") if isinstance(effort, bool) else effort


def prepare(model: ServedModel, fields: Json, caller: Caller) -> Exchange:
    body = ChatBody.read(fields, add_special_tokens=(False,))
    if body.top_logprobs and not body.logprobs:
        raise refusal("top_logprobs", "needs `logprobs` to be true")
    budget = body.thinking_token_budget
    sampling = body.sampling(
        caller,
        logprobs=body.top_logprobs if body.logprobs else None,
        thinking_token_budget=body.reasoning.max_tokens if budget is None else budget,
    )
    with fields_named(constraint=body.constraint_field()):
        request = model.prepare_chat(body.conversation(), sampling)
    return Exchange([request], ChatWriter(body, model, [request]), body.stream)


class ChatWriter(ChoicesWriter[ChatBody]):
    _ID_PREFIX = "chatcmpl-"
    _OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel, requests: list[PreparedRequest]) -> None:
        super().__init__(body, model, requests)
        self._reply_format = requests[0].reply_format
        self._no_content = None if self._reply_format.functions else ""
        self._replies: dict[int, ReplyParser] = {}

    def whole(self, results: Sequence[GenerationResult]) -> Json:
        answer = super().whole(results)
        if self._body.return_token_ids:
            answer["prompt_token_ids"] = self._requests[0].prompt_token_ids
        if (top_count := self._body.prompt_logprobs) is not None:
            entries = results[0].prompt_logprobs or ()
            answer["prompt_logprobs"] = prompt_logprobs(self._tokenizer, entries, top_count)
        return answer

    def _choice_event(self, index: int, fields: Json, **outer: object) -> bytes:
        if self._body.return_token_ids and "role" in fields["delta"]:
            outer["prompt_token_ids"] = self._requests[0].prompt_token_ids
        return super()._choice_event(index, fields, **outer)

    def _text_fields(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def _streamed_fields(self, chunk: TokenChunk) -> list[Json]:
        choices: list[Json] = []
        if (reply := self._replies.get(chunk.index)) is None:
            reply = self._replies[chunk.index] = ReplyParser(self._reply_format)
            choices.append({"delta": {"role": "assistant", "content": self._no_content}})
        events = reply.push(chunk.text, chunk.finish_reason)
        deltas = [delta for block, text in events if (delta := self._delta(reply, block, text))]
        if reply.ending:  # A custom tool's input is known only once its JSON has been read.
            deltas += (
                {"tool_calls": [{"index": index, "custom": {"input": custom_input(call.text)}}]}
                for index, call in enumerate(b for b in reply.blocks if b.kind == "call")
                if self._is_custom(call)
            )
        choices += ({"delta": delta} for delta in deltas)
        extras: Json = {"token_ids": chunk.token_ids} if self._body.return_token_ids else {}
        if chunk.logprobs:
            extras["logprobs"] = chat_logprobs(self._tokenizer, chunk.logprobs)
        if extras:
            choices.append((choices.pop() if deltas else {"delta": {}}) | extras)
        if reply.ending:
            choices.append({"delta": {}, "finish_reason": reply.ending})
        return choices

    def _whole_fields(self, chunk: TokenChunk) -> Json:
        reply = self._replies[chunk.index] = ReplyParser(self._reply_format)
        reply.push(chunk.text, chunk.finish_reason)
        message: Json = {"role": "assistant", "content": self._no_content, "refusal": None}
        for block in reply.blocks:
            if key := _KEY_OF_KIND.get(block.kind):
                message[key] = (message.get(key) or "") + block.text
            else:
                message.setdefault("tool_calls", []).append(self._call(block, block.text))
        scores = chunk.logprobs
        logprobs = None if scores is None else chat_logprobs(self._tokenizer, scores)
        fields = {"message": message, "logprobs": logprobs, "finish_reason": reply.ending}
        return fields | {"token_ids": chunk.token_ids} if self._body.return_token_ids else fields

    def _usage(self, results: Sequence[GenerationResult]) -> Json:
        usage = super()._usage(results)
        if self._reply_format.thinking:
            count = sum(
                self._replies[c.index].count_reasoning_tokens(self._tokenizer, c.token_ids)
                for c in results[0].choices
            )
            usage["completion_tokens_details"] = {"reasoning_tokens": count}
        return usage

    def _delta(self, reply: ReplyParser, block: Block, text: str | None) -> Json | None:
        if key := _KEY_OF_KIND.get(block.kind):
            return {key: text} if text else None
        if text is not None and self._is_custom(block):
            return None
        index = sum(earlier.kind == "call" for earlier in reply.blocks[: block.index])
        call = self._call(block, "") if text is None else {"function": {"arguments": text}}
        return {"tool_calls": [{"index": index, **call}]}

    def _call(self, block: Block, arguments: str) -> Json:
        kind, call = "function", {"arguments": arguments}
        if self._is_custom(block):
            kind, call = "custom", {"input": custom_input(arguments)}
        return {"id": f"call_{block.id}", "type": kind, kind: {"name": block.tool_name, **call}}

    def _is_custom(self, call: Block) -> bool:
        return self._body.tool_set.declared(call.tool_name).is_custom
