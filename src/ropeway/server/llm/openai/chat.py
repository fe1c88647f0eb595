"""`/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from ropeway.chat.conversation import Conversation, Json
from ropeway.chat.formats.reader import Block
from ropeway.chat.reply_parser import ReplyParser
from ropeway.core.errors import refusal
from ropeway.core.request import MAX_TOP_LOGPROBS, PreparedRequest
from ropeway.core.results import GenerationResult, TokenChunk
from ropeway.server.access import Caller
from ropeway.server.errors import fields_named
from ropeway.server.llm.answer import Exchange
from ropeway.server.llm.bodies import Items, Strict
from ropeway.server.llm.message_parts import tool_call
from ropeway.server.llm.openai.bodies import ChoicesBody, ReasoningEffort, ToolsBody
from ropeway.server.llm.openai.logprobs import chat_logprobs, prompt_logprobs
from ropeway.server.llm.openai.writers import ChoicesWriter
from ropeway.server.llm.unsupported import skip_tool
from ropeway.serving.served_model import ServedModel

_KEY_OF_KIND = {"text": "content", "reasoning": "reasoning_content"}


class _CalledFunction(Strict):
    name: str
    arguments: str | Json = ""


class _ToolCall(Strict):
    id: str | None = None
    function: _CalledFunction


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None  # Checked where the template is applied.
    tool_calls: Items[_ToolCall] | None = None

    def for_template(self, field: str) -> Json:
        message = {key: v for key, v in (self.model_extra or {}).items() if v is not None}
        for key in ("function_call", "audio"):
            if message.pop(key, None):
                raise refusal(f"{field}.{key}", "is not supported")
        if "reasoning" in message:  # vLLM's newer name
            message.setdefault("reasoning_content", message["reasoning"])
        if self.tool_calls:
            message["tool_calls"] = [
                tool_call(call.id, call.function.name, call.function.arguments, field)
                for call in self.tool_calls
            ]
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name for it
        return {**message, "role": role, "content": self.content}


class ChatBody(ChoicesBody, ToolsBody):
    messages: Items[_Message]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    web_search_options: Json | None = None
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def conversation(self) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise refusal("add_generation_prompt", "must be false with `continue_final_message`")
        if self.web_search_options is not None:
            skip_tool("web_search")
        return self.conversation_of(
            [m.for_template(f"messages[{i}]") for i, m in enumerate(self.messages)],
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt is not False,
        )


def prepare(model: ServedModel, fields: Json, caller: Caller) -> Exchange:
    body = ChatBody.read(fields, add_special_tokens=(False,))
    if body.top_logprobs and not body.logprobs:
        raise refusal("top_logprobs", "needs `logprobs` to be true")
    sampling = body.sampling(caller, logprobs=body.top_logprobs if body.logprobs else None)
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
        if (top_count := self._body.prompt_logprobs) is not None:
            entries = results[0].prompt_logprobs or ()
            answer["prompt_logprobs"] = prompt_logprobs(self._tokenizer, entries, top_count)
        return answer

    def _text_fields(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def _streamed_fields(self, chunk: TokenChunk) -> list[Json]:
        choices: list[Json] = []
        if (reply := self._replies.get(chunk.index)) is None:
            reply = self._replies[chunk.index] = ReplyParser(self._reply_format)
            choices.append({"delta": {"role": "assistant", "content": self._no_content}})
        events = reply.push(chunk.text, chunk.finish_reason)
        deltas = [delta for block, text in events if (delta := _delta(reply, block, text))]
        choices += ({"delta": delta} for delta in deltas)
        if chunk.logprobs:
            if not deltas:
                choices.append({"delta": {}})
            choices[-1]["logprobs"] = chat_logprobs(self._tokenizer, chunk.logprobs)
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
                message.setdefault("tool_calls", []).append(_call(block, block.text))
        scores = chunk.logprobs
        logprobs = None if scores is None else chat_logprobs(self._tokenizer, scores)
        return {"message": message, "logprobs": logprobs, "finish_reason": reply.ending}

    def _usage(self, results: Sequence[GenerationResult]) -> Json:
        usage = super()._usage(results)
        if self._reply_format.thinking:
            count = sum(
                self._replies[c.index].count_reasoning_tokens(self._tokenizer, c.token_ids)
                for c in results[0].choices
            )
            usage["completion_tokens_details"] = {"reasoning_tokens": count}
        return usage


def _delta(reply: ReplyParser, block: Block, text: str | None) -> Json | None:
    if key := _KEY_OF_KIND.get(block.kind):
        return {key: text} if text else None
    index = sum(earlier.kind == "call" for earlier in reply.blocks[: block.index])
    call = _call(block, "") if text is None else {"function": {"arguments": text}}
    return {"tool_calls": [{"index": index, **call}]}


def _call(block: Block, arguments: str) -> Json:
    function = {"name": block.tool_name, "arguments": arguments}
    return {"id": f"call_{block.id}", "type": "function", "function": function}
