"""The steps from which a format builds its streaming parser, and the blocks that they fill."""

import uuid
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from ropeway.core.reply_format import ReplyFormat
from ropeway.text.stop_strings import start_of_partial_match

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
"""A step of a parser. It yields when it needs more text than has come."""
BlockKind = Literal["reasoning", "text", "call"]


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
        self.blocks: list[Block] = []
        self.events: list[Event] = []
        self.call_count = 0
        self.is_in_call = False
        """From `begin_call` until the format has read the last of the arguments."""

    def take(self, length: int) -> str:
        taken, self.unread = self.unread[:length], self.unread[length:]
        return taken

    def comes_next(self, marker: str) -> Reading[bool]:
        """Looks past white space, and consumes nothing."""
        while not (ahead := self.unread.lstrip()).startswith(marker):
            if self.has_ended or not marker.startswith(ahead):
                return False
            yield
        return True

    def accept(self, marker: str, *, or_its_start: bool = False) -> Reading[str]:
        """Consumes the marker and the space before it, if it comes next."""
        if (yield from self.comes_next(marker)):
            return self.take(self.unread.index(marker) + len(marker))
        if or_its_start and marker.startswith(self.unread.lstrip()):  # The reply ended in it.
            return self.take(len(self.unread))
        return ""

    def skip_space(self) -> Reading[str]:
        while not (ahead := self.unread.lstrip()) and not self.has_ended:
            yield
        return self.take(len(self.unread) - len(ahead))

    def emit_until(self, kind: BlockKind, marker: str | None) -> Reading[str | None]:
        """Returns the marker with the space before it, or None if the reply ends first."""
        while marker is None or (start := self.unread.find(marker)) < 0:
            certain = self.unread
            if marker and not self.has_ended:
                certain = certain[: start_of_partial_match(certain, marker)].rstrip()
            self.emit(kind, self.take(len(certain)))
            if self.has_ended:
                return None
            yield
        text = self.take(len(self.unread[:start].rstrip()))
        self.emit(kind, text)
        return self.take(start - len(text) + len(marker))

    def begin_call(self, name: str) -> None:
        """Its arguments are emitted next, as the kind `call`."""
        self.call_count += 1
        self.is_in_call = True
        if self._keeps_call:
            self._open("call", name)

    def emit(self, kind: BlockKind, text: str) -> None:
        if not text or (kind == "call" and not self._keeps_call):
            return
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
