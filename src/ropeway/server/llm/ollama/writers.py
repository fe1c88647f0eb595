"""`/api/chat` and `/api/generate`: the answer, as one object or as a line of JSON for each part."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import orjson

from ropeway.chat.conversation import Json
from ropeway.chat.formats.reader import Block
from ropeway.chat.reply_parser import ReplyParser
from ropeway.core.errors import RopewayError
from ropeway.core.request import PreparedRequest
from ropeway.core.results import GenerationResult, TokenChunk, TokenLogprob
from ropeway.server.llm.answer import Exchange
from ropeway.server.llm.ollama.errors import error_body
from ropeway.server.llm.openai.logprobs import chat_logprobs
from ropeway.serving.served_model import ServedModel


class _Writer(ABC):
    """What the two routes share. It reads every chunk, streamed or not, to time the first."""

    def __init__(self, model: ServedModel, name: str | None, request: PreparedRequest) -> None:
        self._model_name = name or model.name  # As the client spelled it.
        self._model = model
        self._load_ns = round(model.waited_s * 1e9)
        self._request = request
        self._reply = ReplyParser(request.reply_format)
        self._started_ns = time.perf_counter_ns()
        self._first_token_ns = 0
        self._parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": []}
        """All that has been said, by kind."""

    def exchange(self, stream: bool) -> Exchange:
        return Exchange(
            [self._request], self, stream, stream_type=b"application/x-ndjson", reads_chunks=True
        )

    def stream_start(self) -> bytes:
        return b""

    def stream_keep_alive(self) -> bytes:
        """A part with no text, since clients take a blank line for broken JSON."""
        return _line(self._part())

    def stream_chunk(self, chunk: TokenChunk) -> bytes:
        self._first_token_ns = self._first_token_ns or time.perf_counter_ns()
        parts, blocks = self._parts, self._reply.blocks
        counts = [len(said) for said in parts.values()]
        for block, text in self._reply.push(chunk.text, chunk.finish_reason):
            if text is None and block.index:
                self._close(blocks[block.index - 1])
            elif text and block.kind != "call":
                parts[block.kind].append(text)
        if chunk.finish_reason and blocks:
            self._close(blocks[-1])
        words, thinking, calls = (said[n:] for said, n in zip(parts.values(), counts, strict=True))
        is_news = words or thinking or calls or chunk.logprobs
        return _line(self._part(words, thinking, calls, chunk.logprobs)) if is_news else b""

    def stream_end(self, results: Sequence[GenerationResult]) -> bytes:
        return _line(self._part() | self._ending(results[0]))

    def stream_error(self, error: RopewayError) -> bytes:
        return _line(error_body(error))

    def whole(self, results: Sequence[GenerationResult]) -> Json:
        if not self._first_token_ns:  # A batch gives no chunks.
            self.stream_chunk(TokenChunk(results[0].text, finish_reason=results[0].finish_reason))
        text, thinking, calls = self._parts.values()
        return self._part(text, thinking, calls, results[0].logprobs) | self._ending(results[0])

    def _close(self, block: Block) -> None:
        """A call is sent whole. Arguments that are no object have no place but the text."""
        if block.kind != "call":
            return
        try:
            is_object = isinstance(orjson.loads(block.text), dict)
        except orjson.JSONDecodeError:
            is_object = False
        if not is_object:
            self._parts["text"].append(block.text)
            return
        # As written, so that a long integer keeps its digits. JSON's strings hold no line break.
        arguments = orjson.Fragment(block.text.replace("\n", " ").replace("\r", " "))
        calls = self._parts["call"]
        function = {"index": len(calls), "name": block.tool_name, "arguments": arguments}
        calls.append({"id": f"call_{block.id}", "function": function})

    def _part(
        self,
        text: Sequence[str] = (),
        thinking: Sequence[str] = (),
        calls: Sequence[Json] = (),
        logprobs: Sequence[TokenLogprob] | None = None,
    ) -> Json:
        others = {"thinking": "".join(thinking), "tool_calls": calls}
        said = self._said("".join(text), {name: value for name, value in others.items() if value})
        part = {"model": self._model_name, "created_at": datetime.now(UTC), **said, "done": False}
        if logprobs:
            part["logprobs"] = chat_logprobs(self._model.tokenizer, logprobs)["content"]
        return part

    def _ending(self, result: GenerationResult) -> Json:
        ended_ns = time.perf_counter_ns()
        return {
            "done": True,
            "done_reason": result.finish_reason,
            "total_duration": self._load_ns + ended_ns - self._started_ns,
            "load_duration": self._load_ns,
            "prompt_eval_count": result.usage.prompt_tokens,
            "prompt_eval_cached_count": result.usage.cached_tokens,
            "prompt_eval_duration": self._first_token_ns - self._started_ns,
            "eval_count": result.usage.completion_tokens,
            "eval_duration": ended_ns - self._first_token_ns,
            **self._model.provenance(result),
        }

    @abstractmethod
    def _said(self, text: str, others: Json) -> Json: ...


class ChatWriter(_Writer):
    """The writer for `/api/chat`."""

    def _said(self, text: str, others: Json) -> Json:
        return {"message": {"role": "assistant", "content": text, **others}}


class GenerateWriter(_Writer):
    """The writer for `/api/generate`, which ends with the ids that a next request may continue."""

    def __init__(
        self, model: ServedModel, name: str | None, request: PreparedRequest, *, is_raw: bool
    ) -> None:
        super().__init__(model, name, request)
        self._is_raw = is_raw

    def _said(self, text: str, others: Json) -> Json:
        return {"response": text, **others}

    def _ending(self, result: GenerationResult) -> Json:
        context = [*(self._request.prompt_token_ids or ()), *result.token_ids]
        return super()._ending(result) | ({} if self._is_raw else {"context": context})


def _line(content: Json) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_APPEND_NEWLINE)
