"""`/v1/messages`: the answer, as a message or as its events."""

import uuid
from collections.abc import Sequence
from typing import Any

import orjson
import pydantic_core

from ropeway.chat.conversation import Json
from ropeway.chat.formats.reader import Block
from ropeway.core.errors import RopewayError
from ropeway.core.request import PreparedRequest
from ropeway.core.results import GenerationResult
from ropeway.server.http.json_io import check_nesting
from ropeway.server.llm.anthropic.errors import error_body
from ropeway.server.llm.block_writer import BlockWriter, named_event
from ropeway.serving.served_model import ServedModel


class MessageWriter(BlockWriter):
    def __init__(self, model: ServedModel, request: PreparedRequest) -> None:
        super().__init__(request.reply_format)
        self._model = model
        self._empty_message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(request.prompt_token_ids or ()), "output_tokens": 0},
        }

    def stream_start(self) -> bytes:
        return _event("message_start", message=self._empty_message)

    def stream_keep_alive(self) -> bytes:
        return _event("ping")

    def stream_end(self, results: Sequence[GenerationResult]) -> bytes:
        fields = {"delta": self._ending(results[0]), "usage": _usage(results[0])}
        delta = _event("message_delta", **fields, **self._model.provenance(results[0]))
        return delta + _event("message_stop")

    def stream_error(self, error: RopewayError) -> bytes:
        return named_event(error_body(error))

    def _block_opened(self, block: Block) -> bytes:
        return _event("content_block_start", index=block.index, content_block=_content(block, ""))

    def _block_grew(self, block: Block, text: str) -> bytes:
        if block.kind == "call":
            return b""  # Clients raise on input that is not JSON, so it is sent once it is known.
        key = "text" if block.kind == "text" else "thinking"
        return _delta(block, {"type": f"{key}_delta", key: text})

    def _block_closed(self, block: Block) -> bytes:
        events = b""
        if block.kind == "call":
            arguments = orjson.dumps(_tool_input(block.text)).decode()
            events = _delta(block, {"type": "input_json_delta", "partial_json": arguments})
        elif block.kind == "reasoning":
            events = _delta(block, {"type": "signature_delta", "signature": block.id})
        return events + _event("content_block_stop", index=block.index)

    def _finished(self, result: GenerationResult) -> Json:
        content = [_content(block, block.text) for block in self._reply.blocks]
        ending = self._ending(result) | self._model.provenance(result)
        return {**self._empty_message, "content": content, **ending, "usage": _usage(result)}

    def _ending(self, result: GenerationResult) -> Json:
        stop_sequence = None
        if self._reply.ending == "tool_calls":
            calls = [block.text for block in self._reply.blocks if block.kind == "call"]
            # Or the client would run a tool with other arguments than the model wrote.
            reason = "end_turn" if None in map(_object_in, calls) else "tool_use"
        elif self._reply.ending == "length":
            is_full = result.usage.total_tokens >= self._model.max_model_len
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        else:
            stop_sequence = result.choices[0].stop_string
            reason = "stop_sequence" if stop_sequence else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_sequence}


def _content(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        # Clients send back only a thought that is signed. Nothing here checks the signature.
        return {"type": "thinking", "thinking": text, "signature": block.id if text else ""}
    call = {"id": f"toolu_{block.id}", "name": block.tool_name, "input": _tool_input(text)}
    return {"type": "tool_use", **call}


def _tool_input(arguments: str) -> orjson.Fragment:
    """This dialect has no place for broken JSON, so it gets the part that can be read."""
    value = _object_in(arguments, allow_partial=True) or {}
    # orjson cannot write an integer past 64 bits.
    return orjson.Fragment(pydantic_core.to_json(value, inf_nan_mode="null"))


def _object_in(arguments: str, *, allow_partial: bool = False) -> Json | None:
    try:
        value = pydantic_core.from_json(arguments, allow_partial=allow_partial, allow_inf_nan=False)
        check_nesting(value)
    except (ValueError, TypeError):
        return None
    return value if isinstance(value, dict) else None


def _usage(result: GenerationResult) -> Json:
    """Here, unlike at OpenAI, `input_tokens` leaves out those that were cached."""
    usage = result.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _delta(block: Block, delta: Json) -> bytes:
    return _event("content_block_delta", index=block.index, delta=delta)


def _event(kind: str, **fields: Any) -> bytes:
    return named_event({"type": kind, **fields})
