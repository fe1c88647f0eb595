"""The one parser of replies: it gives their reasoning, text and tool calls as they are written."""

from collections.abc import Sequence
from typing import Literal

from ropeway.chat.formats import FORMATS
from ropeway.chat.formats.grammar import marker_parts
from ropeway.chat.formats.reader import BlockKind, Event, Reader, Reading
from ropeway.core.reply_format import ReplyFormat
from ropeway.core.results import FinishReason, Message, ToolCall
from ropeway.text.tokenizer import Tokenizer

_CALL_HEAD_LENGTH = 256  # What may still be a call after this many characters is taken for one.


class ReplyParser:
    """One choice's reply, as blocks. How it is cut changes none, so streamed and whole agree.

    White space around a marker is dropped. What only looked like a call comes back as text.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._reader = Reader(reply_format)
        self._reading = self._read_reply()
        self._thought_end = reply_format.thinking.end if reply_format.thinking else ""
        self.blocks = self._reader.blocks
        self.has_thought = False
        """Whether a thought has begun, even an empty one."""
        self.is_thinking = bool(reply_format.thinking and reply_format.thinking.is_begun)
        """From the thought's start until its end, or until a call opens in it."""
        self.ending: Literal[FinishReason, "tool_calls"] | None = None

    def push(self, text: str, finish_reason: FinishReason | None = None) -> list[Event]:
        """Returns what is now certain. The last part of a reply has a `finish_reason`."""
        reader = self._reader
        reader.unread += text
        reader.has_ended = finish_reason is not None
        reader.is_cut_off = finish_reason == "length"
        next(self._reading, None)
        has_called = finish_reason == "stop" and reader.call_count and not reader.is_in_call
        self.ending = "tool_calls" if has_called else finish_reason
        events, reader.events = reader.events, []
        return events

    @property
    def held_text(self) -> str:
        """What has been pushed, and is in no block yet."""
        return self._reader.unread

    def message(self) -> Message:
        calls = [ToolCall(b.tool_name, b.text) for b in self.blocks if b.kind == "call"]
        return Message(self._joined("text"), self._joined("reasoning"), calls)

    def count_reasoning_tokens(self, tokenizer: Tokenizer, token_ids: Sequence[int]) -> int:
        """How many of the reply's tokens it takes to get past the marker that ends its thought."""
        if not (self._thought_end and self.blocks and self.blocks[0].kind == "reasoning"):
            return 0
        marker, recent = self._thought_end.encode(), b""
        for count, token_id in enumerate(token_ids, start=1):
            recent = recent[-len(marker) :] + tokenizer.token_bytes(token_id)
            if marker in recent:
                return count
        return len(token_ids)

    def _read_reply(self) -> Reading[None]:
        reader, thinking = self._reader, self._format.thinking
        if thinking and (thinking.is_begun or (yield from reader.accept(thinking.start))):
            self.has_thought = self.is_thinking = True
            yield from reader.skip_space()
            yield from self._read_thought(thinking.end)
        if self._format.call_format:
            yield from FORMATS[self._format.call_format].read_answer(reader)
        else:
            yield from reader.emit_until("text")

    def _read_thought(self, end: str) -> Reading[None]:
        """A call in it is a draft if the thought goes on to its end, and meant if it does not."""
        reader, name = self._reader, self._format.call_format
        openings = FORMATS[name].openings if name and reader.functions else ()
        while marker := (yield from reader.emit_until("reasoning", end, *openings)):
            self.is_thinking = False
            if marker.endswith(end):
                break
            if not (yield from self._opens_call(marker.strip(), end)):
                reader.emit("reasoning", marker)
                self.is_thinking = True
                continue
            reader.unread = marker + reader.unread
            if (yield from reader.find(end)) < 0 and not reader.is_cut_off:
                reader.is_in_thought, self._thought_end = True, marker.strip()
                return
            yield from reader.emit_until("reasoning", end)
            break
        yield from reader.skip_space()

    def _opens_call(self, opening: str, end: str) -> Reading[bool]:
        """A thought may only mention the marker. It is tried on a copy, and nothing is consumed."""
        reader, trial, tried_length = self._reader, Reader(self._format), 0
        trial.unread = opening
        reading = FORMATS[self._format.call_format or ""].read_answer(trial)
        while end not in (ahead := reader.unread[:_CALL_HEAD_LENGTH]):
            trial.unread += ahead[tried_length:]
            tried_length = len(ahead)
            next(reading, None)
            if trial.blocks:
                return trial.blocks[0].kind == "call"
            if tried_length == _CALL_HEAD_LENGTH or reader.has_ended:
                return True
            yield
        return False

    def _joined(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)


def parse_message(
    reply_format: ReplyFormat, text: str, finish_reason: FinishReason = "stop"
) -> Message:
    """The message in a whole reply."""
    if reply_format.is_plain_text:
        return Message(text)
    parser = ReplyParser(reply_format)
    parser.push(text, finish_reason)
    return parser.message()


def hides_markers(reply_format: ReplyFormat, tokenizer: Tokenizer) -> bool:
    """Whether the parser needs a marker that the text has only if it keeps special tokens."""
    thinking, name = reply_format.thinking, reply_format.call_format
    markers = FORMATS[name].markers if name else ()
    markers += (thinking.start, thinking.end) if thinking else ()
    return any(part in tokenizer.special_token_texts for m in markers for part in marker_parts(m))


def end_token_ids(reply_format: ReplyFormat, tokenizer: Tokenizer) -> list[int]:
    """The tokens that end a reply in this format, whether or not the checkpoint lists them."""
    name, ids = reply_format.call_format, tokenizer.added_token_ids
    return [ids[marker] for marker in FORMATS[name].end_markers if marker in ids] if name else []
