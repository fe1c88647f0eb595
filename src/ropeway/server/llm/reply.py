"""The one stream of events that every dialect words: a reply's blocks, as they grow."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from ropeway.chat.reply_parser import Piece, ReplyParser
from ropeway.core.reply_format import THINK_END, ReplyFormat
from ropeway.core.results import FinishReason, GenerationResult, TokenChunk
from ropeway.text.tokenizer import Tokenizer

Ending = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Block:
    """A run of reasoning or of text, or one call, whose text is its arguments."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    tool_name: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class Reply:
    """One choice's message. A whole answer is read as one long chunk, so the two forms agree."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._parser = ReplyParser(reply_format) if reply_format.markers else None
        self.blocks: list[Block] = []
        self.ending: Ending | None = None

    def read(self, text: str, finish_reason: FinishReason | None) -> list[tuple[Block, str | None]]:
        """Returns each block that grew, with its new text. None announces a new block."""
        self.ending = finish_reason
        if self._parser is None:
            pieces = [Piece("text", text)] if text else []
        else:
            pieces = self._parser.push(text, is_last=finish_reason is not None)
            if finish_reason == "stop" and self._parser.has_whole_calls:
                self.ending = "tool_calls"
        events: list[tuple[Block, str | None]] = []
        blocks = self.blocks
        for kind, added in pieces:
            if kind == "call" or (kind != "arguments" and not (blocks and blocks[-1].kind == kind)):
                blocks.append(Block(len(blocks), kind, added if kind == "call" else ""))
                events.append((blocks[-1], None))
            if kind != "call":
                blocks[-1].texts.append(added)
                events.append((blocks[-1], added))
        return events


class BlockWriter(ABC):
    """For the dialects that stream one block at a time, between an opening and a closing event."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._reply = Reply(reply_format)

    def stream_chunk(self, chunk: TokenChunk) -> bytes:
        blocks = self._reply.blocks
        events = b""
        for block, text in self._reply.read(chunk.text, chunk.finish_reason):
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
        self._reply.read(results[0].text, results[0].finish_reason)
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


def count_reasoning_tokens(tokenizer: Tokenizer, reply: Reply, token_ids: Sequence[int]) -> int:
    """The tokens up to and including the marker that ends the reasoning."""
    if not reply.blocks or reply.blocks[0].kind != "reasoning":
        return 0
    marker, recent = THINK_END.encode(), b""
    for count, token_id in enumerate(token_ids, start=1):
        recent = recent[-len(marker) :] + tokenizer.token_bytes(token_id)
        if marker in recent:
            return count
    return len(token_ids)
