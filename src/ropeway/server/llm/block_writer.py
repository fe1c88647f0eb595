"""What the dialects share that word a reply as a list of blocks: Responses and Messages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import orjson

from ropeway.chat.formats.reader import Block
from ropeway.chat.reply_parser import ReplyParser
from ropeway.core.reply_format import ReplyFormat
from ropeway.core.results import GenerationResult, TokenChunk


class BlockWriter(ABC):
    """A writer that streams one block at a time, between an opening and a closing event."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._reply = ReplyParser(reply_format)

    def stream_chunk(self, chunk: TokenChunk) -> bytes:
        blocks = self._reply.blocks
        events = b""
        for block, text in self._reply.push(chunk.text, chunk.finish_reason):
            if text is not None:
                events += self._block_grew(block, text)
                continue
            if block.index:
                events += self._block_closed(blocks[block.index - 1])
            events += self._block_opened(block)
        if chunk.finish_reason and blocks:
            events += self._block_closed(blocks[-1])
        return events

    def whole(self, results: Sequence[GenerationResult]) -> dict[str, Any]:
        self._reply.push(results[0].text, results[0].finish_reason)
        return self._finished(results[0])

    @abstractmethod
    def _block_opened(self, block: Block) -> bytes: ...

    @abstractmethod
    def _block_grew(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _block_closed(self, block: Block) -> bytes: ...

    @abstractmethod
    def _finished(self, result: GenerationResult) -> dict[str, Any]:
        """The whole answer, once the reply has been read."""


def named_event(fields: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (fields["type"].encode(), orjson.dumps(fields))
