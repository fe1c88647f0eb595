"""`/v1/responses`: the answer, as a response object or as its events."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from ropeway.chat.conversation import Json
from ropeway.chat.formats.reader import Block
from ropeway.core.errors import BackpressureError, RopewayError
from ropeway.core.reply_format import ReplyFormat
from ropeway.core.results import GenerationResult
from ropeway.server.llm.block_writer import BlockWriter, named_event
from ropeway.server.llm.openai.builtin_tools import call_fields
from ropeway.server.llm.openai.response_items import packed_reasoning
from ropeway.server.llm.openai.tools import ToolSet, custom_input
from ropeway.serving.served_model import ServedModel

_ID_PREFIX = {"text": "msg_", "reasoning": "rs_", "call": "fc_", "custom": "ctc_", "builtin": "tc_"}
_EVENT_STEM = {
    "text": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
_PLACE_IN_ITEM: dict[str, Json] = {
    "text": {"content_index": 0, "logprobs": []},
    "reasoning": {"content_index": 0},
    "call": {},
}


class ResponseWriter(BlockWriter):
    def __init__(
        self,
        settings: Json,
        model: ServedModel,
        reply_format: ReplyFormat,
        tools: ToolSet,
        *,
        on_finished: Callable[[Json], None],
        packs_reasoning: bool,
    ) -> None:
        """`on_finished` gets the response before the client does, and fails it by raising."""
        super().__init__(reply_format)
        self._on_finished = on_finished
        self._model = model
        self._tools = tools
        self._packs_reasoning = packs_reasoning
        self._sequence_numbers = itertools.count()
        self._in_progress = {
            "id": settings["id"],
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **settings,
        }

    def stream_start(self) -> bytes:
        return self._event("created", response=self._in_progress) + self.stream_keep_alive()

    def stream_keep_alive(self) -> bytes:
        """An event and not a comment, because agents time the gaps between events."""
        return self._event("in_progress", response=self._in_progress)

    def stream_end(self, results: Sequence[GenerationResult]) -> bytes:
        try:
            response = self._finished(results[0])
        except RopewayError as error:
            return self.stream_error(error)
        return self._event(response["status"], response=response)

    def stream_error(self, error: RopewayError) -> bytes:
        code = "rate_limit_exceeded" if isinstance(error, BackpressureError) else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self._in_progress | failure)

    def _block_opened(self, block: Block) -> bytes:
        if self._kind(block) == "builtin":
            return b""  # Its item has a shape only once its JSON has been read.
        item = self._item(block, "") | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        events = self._event("output_item.added", output_index=block.index, item=item)
        return events + self._part_event("added", block, "")

    def _block_grew(self, block: Block, text: str) -> bytes:
        if self._kind(block) in ("custom", "builtin"):
            return b""  # Its input is known only once its JSON has been read.
        return self._text_event("delta", block, delta=text)

    def _block_closed(self, block: Block) -> bytes:
        item = self._item(block, block.text)
        if self._kind(block) == "builtin":
            events = self._builtin_events(block, item)
        elif self._kind(block) == "custom":
            events = self._text_event("delta", block, delta=item["input"])
            events += self._text_event("done", block, input=item["input"])
        elif block.kind == "call":
            events = self._text_event("done", block, name=item["name"], arguments=block.text)
        else:
            events = self._text_event("done", block, text=block.text)
        events += self._part_event("done", block, block.text)
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def _builtin_events(self, block: Block, item: Json) -> bytes:
        """All that come before the item is done."""
        added, commands = item | {"status": "in_progress"}, []
        if item["type"] == "shell_call":
            added["action"] = item["action"] | {"commands": []}
            commands = item["action"]["commands"]
        events = self._event("output_item.added", output_index=block.index, item=added)
        for index, command in enumerate(commands):
            place = {"output_index": block.index, "command_index": index}
            events += self._event("shell_call_command.added", **place, command="")
            events += self._event("shell_call_command.delta", **place, delta=command)
            events += self._event("shell_call_command.done", **place, command=command)
        return events

    def _finished(self, result: GenerationResult) -> Json:
        usage, is_cut = result.usage, self._reply.ending == "length"
        reasoning_tokens = self._reply.count_reasoning_tokens(
            self._model.tokenizer, result.token_ids
        )
        response = self._in_progress | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, block.text) for block in self._reply.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
            **self._model.provenance(result),
        }
        self._on_finished(response)
        return response

    def _kind(self, block: Block) -> str:
        if block.kind != "call":
            return block.kind
        tool = self._tools.declared(block.tool_name)
        return "builtin" if tool.is_builtin else "custom" if tool.is_custom else "call"

    def _item_id(self, block: Block) -> str:
        """It holds the response's id, so that a reference to it needs no index."""
        stem = self._in_progress["id"].removeprefix("resp_")
        return f"{_ID_PREFIX[self._kind(block)]}{stem}_{block.index}"

    def _item(self, block: Block, text: str) -> Json:
        is_cut = self._reply.ending == "length" and block is self._reply.blocks[-1]
        item = {"id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            tool = self._tools.declared(block.tool_name)
            item["call_id"] = f"call_{block.id}"
            if tool.is_builtin:
                if is_cut and tool.name == "apply_patch":
                    item["status"] = "in_progress"  # Its type has no `incomplete`.
                return {"type": f"{tool.name}_call", **item, **call_fields(tool.name, text)}
            item["name"] = tool.name
            if tool.namespace:
                item["namespace"] = tool.namespace
            if tool.is_custom:
                return {"type": "custom_tool_call", **item, "input": custom_input(text)}
            return {"type": "function_call", **item, "arguments": text}
        content = [_part(block, text)]
        if block.kind == "reasoning":
            if self._packs_reasoning:
                item["encrypted_content"] = packed_reasoning(text)
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _part_event(self, step: str, block: Block, text: str) -> bytes:
        if block.kind == "call":
            return b""
        place = {"item_id": self._item_id(block), "output_index": block.index, "content_index": 0}
        return self._event(f"content_part.{step}", **place, part=_part(block, text))

    def _text_event(self, step: str, block: Block, **fields: str) -> bytes:
        return self._event(
            f"{_EVENT_STEM[self._kind(block)]}.{step}",
            item_id=self._item_id(block),
            output_index=block.index,
            **_PLACE_IN_ITEM[block.kind],
            **fields,
        )

    def _event(self, kind: str, **fields: Any) -> bytes:
        number = next(self._sequence_numbers)
        return named_event({"type": f"response.{kind}", "sequence_number": number, **fields})


def response_id_of_item(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
