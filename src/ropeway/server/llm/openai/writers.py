"""Words an answer as a list of choices, streamed or whole: what chat and text completions share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

import orjson

from ropeway.chat.conversation import Json
from ropeway.core.errors import RopewayError
from ropeway.core.request import PreparedRequest
from ropeway.core.results import GenerationResult, TokenChunk
from ropeway.engine.output import told_seed
from ropeway.server.llm.bodies import tier_of
from ropeway.server.llm.openai.bodies import ChoicesBody
from ropeway.server.llm.openai.errors import error_body
from ropeway.serving.served_model import ServedModel

_DONE = b"data: [DONE]\n\n"
_TEXT_PLACEHOLDER = "\0"
_Body = TypeVar("_Body", bound=ChoicesBody)


class ChoicesWriter(ABC, Generic[_Body]):
    """A writer of choices. It words a whole one as one long chunk, so both forms agree."""

    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: _Body, model: ServedModel, requests: list[PreparedRequest]) -> None:
        self._body = body
        self._model = model
        self._tokenizer = model.tokenizer
        self._requests = requests
        first = requests[0]
        self._is_plain_text = (
            first.reply_format.is_plain_text
            and first.logprobs is None
            and not body.return_token_ids
        )
        """Between its first and last chunk, a choice only passes its text on."""
        self._head: Json = {
            "id": self._ID_PREFIX + uuid.uuid4().hex,
            "object": self._CHUNK_OBJECT if body.stream else self._OBJECT,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": None,  # Only the replica that answers can tell.
        }
        self._seeds = [told_seed(request) for request in requests]
        self._shares_seed = len(set(self._seeds)) == 1
        """If not, each prompt of a list has drawn its own, which its choices carry."""
        if self._shares_seed and self._seeds[0] is not None:
            self._head["seed"] = self._seeds[0]
        if "service_tier" in body.model_fields_set:
            self._head["service_tier"] = tier_of(first)
        if body.stream_options.include_usage:
            self._head["usage"] = None
        self._text_frames: dict[int, tuple[bytes, bytes]] = {}

    def stream_start(self) -> bytes:
        return b""

    def stream_keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def stream_chunk(self, chunk: TokenChunk) -> bytes:
        frame = self._text_frames.get(chunk.index)
        if frame and not chunk.finish_reason:
            # Even an empty text, as for half a character: clients time a stream by its events.
            return orjson.dumps(chunk.text).join(frame)
        self._head["system_fingerprint"] = self._model.system_fingerprint(chunk.system_fingerprint)
        if self._is_plain_text and not frame:
            # Nearly all events differ only in their text, so the rest is serialized once.
            event = self._choice_event(chunk.index, self._text_fields(_TEXT_PLACEHOLDER))
            before, _, after = event.rpartition(orjson.dumps(_TEXT_PLACEHOLDER))
            self._text_frames[chunk.index] = before, after
        return b"".join(self._choice_event(chunk.index, f) for f in self._streamed_fields(chunk))

    def stream_end(self, results: Sequence[GenerationResult]) -> bytes:
        if not self._body.stream_options.include_usage:
            return _DONE
        return (
            _event(self._final_head(results) | {"choices": [], "usage": self._usage(results)})
            + _DONE
        )

    def stream_error(self, error: RopewayError) -> bytes:
        return _event(error_body(error)) + _DONE

    def whole(self, results: Sequence[GenerationResult]) -> Json:
        choices: list[Json] = []
        for result in results:
            for choice in result.choices:
                chunk = TokenChunk(
                    choice.text,
                    choice.token_ids,
                    index=len(choices),
                    logprobs=choice.logprobs,
                    prompt_logprobs=result.prompt_logprobs,
                    finish_reason=choice.finish_reason,
                )
                choices.append(self._numbered(chunk.index) | self._whole_fields(chunk))
        return self._final_head(results) | {"choices": choices, "usage": self._usage(results)}

    def _final_head(self, results: Sequence[GenerationResult]) -> Json:
        """Replicas that differ may have shared a list of prompts, and then no fingerprint holds."""
        fingerprint, *others = {result.system_fingerprint for result in results}
        shared = None if others else self._model.system_fingerprint(fingerprint)
        return self._head | {"system_fingerprint": shared}

    def _numbered(self, index: int) -> Json:
        if self._shares_seed:
            return {"index": index}
        return {"index": index, "seed": self._seeds[index // self._body.n]}

    def _choice_event(self, index: int, fields: Json, **outer: object) -> bytes:
        choice = {**self._numbered(index), "logprobs": None, "finish_reason": None, **fields}
        return _event(self._head | {"choices": [choice], **outer})

    def _usage(self, results: Sequence[GenerationResult]) -> Json:
        usages = [result.usage for result in results]
        return {
            "prompt_tokens": sum(usage.prompt_tokens for usage in usages),
            "completion_tokens": sum(usage.completion_tokens for usage in usages),
            "total_tokens": sum(usage.total_tokens for usage in usages),
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in usages)},
        }

    @abstractmethod
    def _text_fields(self, text: str) -> Json:
        """The fields of a streamed choice that holds this text and nothing else."""

    @abstractmethod
    def _streamed_fields(self, chunk: TokenChunk) -> list[Json]:
        """The choice of each event that the chunk gives."""

    @abstractmethod
    def _whole_fields(self, chunk: TokenChunk) -> Json: ...


def _event(content: Json) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"
