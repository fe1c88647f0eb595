"""The steps from which a format builds its streaming parser, and the blocks that they fill."""

import functools
import re
import uuid
from collections.abc import Callable, Container, Generator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from ropeway.core.reply_format import ReplyFormat
from ropeway.text.stop_strings import start_of_partial_match

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
"""A step of a parser. It yields when it needs more text than has come."""
BlockKind = Literal["reasoning", "text", "call"]

_MAX_NAME_LENGTH = 256


@dataclass(slots=True)
class Block:
    """A run of reasoning or of text, or one call, whose text is its arguments as JSON."""

    index: int
    kind: BlockKind
    tool_name: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


Event = tuple[Block, str | None]
"""A block that grew, with its new text. None announces a new block."""


class Reader:
    """A cursor over a reply that is still being written. No step depends on how it is cut."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.functions = reply_format.functions
        self._parallel_calls = reply_format.parallel_calls
        self.unread = ""
        self.has_ended = False
        self.is_cut_off = False
        """It ended at its limit, and not because the model was done."""
        self.is_in_thought = False
        """Calls are being read from a thought that was never closed, so text is reasoning."""
        self.blocks: list[Block] = []
        self.events: list[Event] = []
        self.call_count = 0
        self.is_in_call = False
        """From `begin_call` until the format has read the last of the arguments."""

    def take(self, length: int) -> str:
        taken, self.unread = self.unread[:length], self.unread[length:]
        return taken

    def comes_next(self, *markers: str, start: int = 0, or_end: bool = False) -> Reading[str]:
        """Which follows `start`, past white space. It consumes nothing.

        With `or_end`, a marker counts too if the reply ends before the whole of it has come.
        """
        while not (ahead := self.unread[start:].lstrip()).startswith(markers):
            begun = next((marker for marker in markers if marker.startswith(ahead)), "")
            if self.has_ended or not begun:
                return begun if or_end else ""
            yield
        return next(filter(ahead.startswith, markers))

    def accept(self, *markers: str, or_its_start: bool = False) -> Reading[str]:
        """Consumes one of the markers and the space before it, if it comes next."""
        marker = yield from self.comes_next(*markers, or_end=or_its_start)
        return marker and self.take(len(self.unread) - len(self.unread.lstrip()) + len(marker))

    def accept_name(
        self, before: str, after: str, among: Container[str] | None = None
    ) -> Reading[str]:
        """Consumes a name with what is around it, if they come next, and returns the name."""
        if before and not (yield from self.comes_next(before)):
            return ""
        start = self.unread.index(before) + len(before)
        ends = _pattern((after, "\n", "<"))
        while not (end := ends.search(self.unread, start, start + _MAX_NAME_LENGTH)):
            if self.has_ended or len(self.unread) > start + _MAX_NAME_LENGTH:
                return ""
            yield
        name = self.unread[start : end.start()].strip()
        if not name or end[0] != after or (among is not None and name not in among):
            return ""
        self.take(end.end())
        return name

    def find(self, marker: str) -> Reading[int]:
        """Where it comes, however far ahead; -1 if the reply ends first. It consumes nothing."""
        while (start := self.unread.find(marker)) < 0 and not self.has_ended:
            yield
        return start

    def await_end(self) -> Reading[None]:
        while not self.has_ended:
            yield

    def skip_space(self) -> Reading[str]:
        while not (ahead := self.unread.lstrip()) and not self.has_ended:
            yield
        return self.take(len(self.unread) - len(ahead))

    def first_of(self, markers: tuple[str, ...]) -> tuple[int, str]:
        """How much of the unread text is surely before any marker, and the marker if it is sure."""
        text = self.unread
        if not markers:
            return len(text), ""
        found = _pattern(markers).search(text)
        length = (
            len(text) if self.has_ended else min(start_of_partial_match(text, m) for m in markers)
        )
        return (found.start(), found[0]) if found and found.start() <= length else (length, "")

    def pass_until(self, write: Callable[[str], None], *markers: str) -> Reading[str]:
        """Writes all that is before a marker, and returns that, unread. Empty if none comes."""
        while True:
            length, marker = self.first_of(markers)
            write(self.take(length))
            if marker or self.has_ended:
                return marker
            yield

    def emit_until(self, kind: BlockKind, *markers: str) -> Reading[str | None]:
        """Returns a marker with the space before it, or None if the reply ends first."""
        while True:
            length, marker = self.first_of(markers)
            text = self.unread[:length]
            if marker or (markers and not self.has_ended):
                text = text.rstrip()
            self.emit(kind, self.take(len(text)))
            if marker:
                return self.take(length - len(text) + len(marker))
            if self.has_ended:
                return None
            yield

    def begin_call(self, name: str) -> None:
        """Its arguments are emitted next, as the kind `call`."""
        self.call_count += 1
        self.is_in_call = True
        if self._keeps_call:
            self._open("call", name)

    def emit(self, kind: BlockKind, text: str) -> None:
        if not text or (kind == "call" and not self._keeps_call):
            return
        if kind == "text" and self.is_in_thought:
            kind = "reasoning"
        if not (self.blocks and self.blocks[-1].kind == kind):
            self._open(kind)
        self.blocks[-1].texts.append(text)
        self.events.append((self.blocks[-1], text))

    @property
    def _keeps_call(self) -> bool:
        return self._parallel_calls or self.call_count == 1

    def _open(self, kind: BlockKind, tool_name: str = "") -> None:
        self.blocks.append(Block(len(self.blocks), kind, tool_name))
        self.events.append((self.blocks[-1], None))


@functools.lru_cache(256)
def _pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
