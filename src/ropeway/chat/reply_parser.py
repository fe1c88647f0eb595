"""Splits a reply into reasoning, text and tool calls while it is being written."""

import json
import re
from collections.abc import Generator
from typing import Literal, NamedTuple, TypeVar

from ropeway.core.reply_format import (
    ARGUMENTS_MARK,
    CALL_ID_MARK,
    THINK_END,
    THINK_START,
    CallFormat,
    ReplyFormat,
    Thinking,
)
from ropeway.text.stop_strings import start_of_partial_match

_T = TypeVar("_T")
_Reading = Generator[None, None, _T]
"""Yields when it needs more text than has come."""

_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_NAMED_CALL_HEAD = re.compile(
    rf"([^\s\[\]]+)(?:{re.escape(CALL_ID_MARK)}\w*)?{re.escape(ARGUMENTS_MARK)}\s*(?=\{{)"
)
_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)

PieceKind = Literal["reasoning", "text", "call", "arguments"]


class Piece(NamedTuple):
    """The text of a `call` is the tool's name. The `arguments` that follow belong to it."""

    kind: PieceKind
    text: str


class ReplyParser:
    """The pieces, joined, do not depend on how the reply is cut. So streamed and whole agree.

    White space around a marker is dropped. What only looked like a call comes back as text.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._unread = ""
        self._has_ended = False
        self._pieces: list[Piece] = []
        self._call_count = 0
        self._is_in_arguments = False
        self._reading = self._read_reply()

    @property
    def has_whole_calls(self) -> bool:
        """The reply has called tools, and did not break off inside a call's arguments."""
        return self._call_count > 0 and not self._is_in_arguments

    def push(self, text: str, *, is_last: bool = False) -> list[Piece]:
        """Returns what is now certain. No piece is empty."""
        self._unread += text
        self._has_ended = is_last
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read_reply(self) -> _Reading[None]:
        thinking, calls = self._format.thinking, self._format.calls
        if thinking is Thinking.BEGUN or (
            thinking is Thinking.MAYBE and (yield from self._accept(THINK_START))
        ):
            yield from self._skip_space()
            yield from self._emit_until("reasoning", THINK_END)
            yield from self._skip_space()
        if calls is None:
            yield from self._emit_until("text", None)
            return
        if calls is CallFormat.LLAMA3 and (yield from self._comes_next("{")):
            yield from self._read_calls(calls, "")
        while (opening := (yield from self._emit_until("text", calls.start))) is not None:
            yield from self._read_calls(calls, opening)

    def _read_calls(self, calls: CallFormat, opening: str) -> _Reading[None]:
        """Reads what follows one marker: a call, or a list of them."""
        is_marked = bool(opening)
        opening += yield from self._accept("[")
        opening += yield from self._skip_space()
        if calls is CallFormat.MISTRAL_NAMED:
            is_call = yield from self._read_named_call(calls)
        else:
            is_call = yield from self._read_json_call(is_marked)
        if not is_call:
            self._emit("text", opening)
            return
        while (yield from self._accept(",")) or (yield from self._accept(";")):
            yield from self._skip_space()
            if not (yield from self._read_json_call(is_marked)):
                return
        yield from self._accept("]")
        if calls is CallFormat.HERMES:
            yield from self._accept(calls.end, or_its_start=True)
        yield from self._skip_space()

    def _read_json_call(self, is_marked: bool) -> _Reading[bool]:
        """Consumes nothing unless it is a call. With no marker, only a known name makes one."""
        if not (yield from self._comes_next("{")):
            return False
        scanner, scanned = _ObjectScanner(), 0
        while not (head := _CALL_HEAD.match(self._unread)):
            if (length := scanner.find_end(self._unread[scanned:])) is not None:
                return self._take_unusual_call(scanned + length, is_marked)
            if self._has_ended:
                return False
            scanned = len(self._unread)
            yield
        if not (is_marked or head[1] in self._format.tool_names):
            return False
        yield from self._read_arguments(head)
        yield from self._read_object(_ObjectScanner(depth=1), None)
        return True

    def _take_unusual_call(self, length: int, is_marked: bool) -> bool:
        """A whole object whose name is not first, or whose arguments are absent or a string."""
        try:
            call = json.loads(self._unread[:length])
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments or {}, ensure_ascii=False)
            (f"{name}{arguments}").encode()  # JSON can spell a lone surrogate, which is no text.
        except (ValueError, RecursionError):
            return False
        if not (isinstance(name, str) and name and (is_marked or name in self._format.tool_names)):
            return False
        self._take(length)
        self._begin_call(name)
        self._emit("arguments", arguments)
        return True

    def _read_named_call(self, calls: CallFormat) -> _Reading[bool]:
        while not (head := _NAMED_CALL_HEAD.match(self._unread)):
            if self._has_ended or calls.start in self._unread:
                return False
            yield
        yield from self._read_arguments(head)
        return True

    def _read_arguments(self, head: re.Match[str]) -> _Reading[None]:
        self._take(head.end())
        self._begin_call(head[1])
        self._is_in_arguments = True
        self._is_in_arguments = not (yield from self._read_object(_ObjectScanner(), "arguments"))

    def _read_object(self, scanner: "_ObjectScanner", kind: PieceKind | None) -> _Reading[bool]:
        """Returns whether the object was closed."""
        while True:
            length = scanner.find_end(self._unread)
            text = self._take(len(self._unread) if length is None else length)
            if kind:
                self._emit(kind, text)
            if length is not None or self._has_ended:
                return length is not None
            yield

    def _emit_until(self, kind: PieceKind, marker: str | None) -> _Reading[str | None]:
        """Returns the marker with the space before it, or None if the reply ends first."""
        while marker is None or (start := self._unread.find(marker)) < 0:
            certain = self._unread
            if marker and not self._has_ended:
                certain = certain[: start_of_partial_match(certain, marker)].rstrip()
            self._emit(kind, self._take(len(certain)))
            if self._has_ended:
                return None
            yield
        text = self._take(len(self._unread[:start].rstrip()))
        self._emit(kind, text)
        return self._take(start - len(text) + len(marker))

    def _comes_next(self, marker: str) -> _Reading[bool]:
        """Looks past white space, and consumes nothing."""
        while not (ahead := self._unread.lstrip()).startswith(marker):
            if self._has_ended or not marker.startswith(ahead):
                return False
            yield
        return True

    def _accept(self, marker: str, *, or_its_start: bool = False) -> _Reading[str]:
        """Consumes the marker and the space before it, if it comes next."""
        if (yield from self._comes_next(marker)):
            return self._take(self._unread.index(marker) + len(marker))
        if or_its_start and marker.startswith(self._unread.lstrip()):  # The reply ended in it.
            return self._take(len(self._unread))
        return ""

    def _skip_space(self) -> _Reading[str]:
        while not (ahead := self._unread.lstrip()) and not self._has_ended:
            yield
        return self._take(len(self._unread) - len(ahead))

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken

    def _begin_call(self, name: str) -> None:
        self._call_count += 1
        self._emit("call", name)

    def _emit(self, kind: PieceKind, text: str) -> None:
        is_surplus = self._call_count > 1 and not self._format.parallel_calls
        if text and not (is_surplus and kind in ("call", "arguments")):
            self._pieces.append(Piece(kind, text))


class _ObjectScanner:
    """Finds where a JSON object ends, given its text in consecutive parts."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._is_in_string = False
        self._is_escaped = False

    def find_end(self, part: str) -> int | None:
        """The length of `part` up to and including the closing brace."""
        if not part:
            return None
        start, self._is_escaped = int(self._is_escaped), False
        for match in _JSON_STRUCTURE.finditer(part, start):
            if match[0] == '"':
                self._is_in_string = not self._is_in_string
            elif match[0][0] == "\\":
                self._is_escaped = len(match[0]) == 1
            elif not self._is_in_string:
                self._depth += 1 if match[0] == "{" else -1
                if self._depth == 0:
                    return match.end()
        return None
