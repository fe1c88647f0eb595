"""Words an answer as a chat completion or a text completion, streamed or whole."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

import orjson

from ropeway.core.errors import RopewayError
from ropeway.core.results import FinishReason, GenerationResult, TokenChunk, Usage
from ropeway.server.openai.bodies import Body, ChatBody, CompletionBody
from ropeway.server.openai.errors import error_body
from ropeway.server.openai.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from ropeway.text.tokenizer import Tokenizer

BodyT = TypeVar("BodyT", bound=Body)
_Json = dict[str, Any]

_DONE = b"data: [DONE]\n\n"
_TEXT_PLACEHOLDER = "\0"


class CompletionsWriter(ABC, Generic[BodyT]):
    """A whole answer is worded as one long chunk would be, so the two forms can't disagree."""

    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, body: BodyT, model_name: str, tokenizer: Tokenizer, prompt_token_ids: Sequence[int]
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._prompt_token_ids = prompt_token_ids
        self._head: _Json = {
            "id": self._ID_PREFIX + uuid.uuid4().hex,
            "object": self._CHUNK_OBJECT if body.stream else self._OBJECT,
            "created": int(time.time()),
            "model": model_name,
        }
        if body.include_usage:
            self._head["usage"] = None
        self._started = False
        # Nearly all events differ only in their text, so the rest is serialized once.
        event = self._choice_event(self._choice(_TEXT_PLACEHOLDER, None, None))
        self._before_text, _, self._after_text = event.rpartition(orjson.dumps(_TEXT_PLACEHOLDER))

    def stream_chunk(self, chunk: TokenChunk) -> bytes:
        if self._started and not chunk.logprobs:
            text = chunk.text
            return self._before_text + orjson.dumps(text) + self._after_text if text else b""
        opening = b"" if self._started else self._stream_opening()
        choice = self._choice(*self._text_and_logprobs(chunk), None)
        self._started = True
        return opening + self._choice_event(choice)

    def stream_end(self, result: GenerationResult) -> bytes:
        events = self._choice_event(self._choice("", None, result.finish_reason))
        if self._body.include_usage:
            events += _event(self._head | {"choices": [], "usage": _usage(result.usage)})
        return events + _DONE

    def stream_error(self, error: RopewayError) -> bytes:
        return _event(error_body(error)) + _DONE

    def whole(self, result: GenerationResult) -> _Json:
        chunk = TokenChunk(
            result.text, logprobs=result.logprobs, prompt_logprobs=result.prompt_logprobs
        )
        choice = self._choice(*self._text_and_logprobs(chunk), result.finish_reason)
        answer = self._head | {"choices": [choice], "usage": _usage(result.usage)}
        if (top_count := self._body.prompt_logprobs) is not None:
            self._prompt_logprobs_holder(answer)["prompt_logprobs"] = prompt_logprobs(
                self._tokenizer, result.prompt_logprobs or (), top_count
            )
        return answer

    def _choice_event(self, choice: _Json) -> bytes:
        return _event(self._head | {"choices": [choice]})

    def _choice(
        self, text: str, logprobs: _Json | None, finish_reason: FinishReason | None
    ) -> _Json:
        content = self._content(text)
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _stream_opening(self) -> bytes:
        return b""

    @abstractmethod
    def _content(self, text: str) -> _Json:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def _text_and_logprobs(self, chunk: TokenChunk) -> tuple[str, _Json | None]: ...

    @abstractmethod
    def _prompt_logprobs_holder(self, answer: _Json) -> _Json:
        """Where vLLM puts `prompt_logprobs`."""


class ChatWriter(CompletionsWriter[ChatBody]):
    _ID_PREFIX = "chatcmpl-"
    _OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def _stream_opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        return self._choice_event(self._choice("", None, None) | role)

    def _content(self, text: str) -> _Json:
        if self._body.stream:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _text_and_logprobs(self, chunk: TokenChunk) -> tuple[str, _Json | None]:
        if not self._body.logprobs:
            return chunk.text, None
        return chunk.text, chat_logprobs(self._tokenizer, chunk.logprobs or ())

    def _prompt_logprobs_holder(self, answer: _Json) -> _Json:
        return answer


class TextWriter(CompletionsWriter[CompletionBody]):
    _ID_PREFIX = "cmpl-"
    _OBJECT = _CHUNK_OBJECT = "text_completion"

    _logprobs: CompletionLogprobs | None = None

    def _content(self, text: str) -> _Json:
        return {"text": text}

    def _text_and_logprobs(self, chunk: TokenChunk) -> tuple[str, _Json | None]:
        body = self._body
        echoes = body.echo and not self._started
        prompt = self._prompt_text() if echoes else ""
        if body.logprobs is None:
            return prompt + chunk.text, None
        self._logprobs = self._logprobs or CompletionLogprobs(self._tokenizer, body.logprobs)
        if not echoes:
            return chunk.text, self._logprobs.of_output(chunk.logprobs or ())
        head = self._logprobs.of_prompt(prompt, self._prompt_token_ids, chunk.prompt_logprobs or ())
        tail = self._logprobs.of_output(chunk.logprobs or ())
        return prompt + chunk.text, {name: head[name] + tail[name] for name in head}

    def _prompt_text(self) -> str:
        prompt = self._body.prompt
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def _prompt_logprobs_holder(self, answer: _Json) -> _Json:
        choice: _Json = answer["choices"][0]
        return choice


def _event(content: _Json) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"


def _usage(usage: Usage) -> _Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
