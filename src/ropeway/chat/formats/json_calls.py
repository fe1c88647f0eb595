"""What the formats share whose calls are JSON: `{"name": ..., "arguments": {...}}`."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ropeway.chat.formats.base import CallFormat
from ropeway.chat.formats.grammar import Grammar, literal
from ropeway.chat.formats.reader import Reader, Reading

_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_LIST_BREAKS = (', {"name"', ',{"name"', '; {"name"')
_NEXT_IN_LIST = re.compile(rf"[,;]\s*(?={_CALL_HEAD.pattern})")
_OPEN_OBJECT = '{"arguments": {}'
_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class JsonCallFormat(CallFormat):
    """A format of JSON calls. Models mix up the spellings of a list, so each reads them all."""

    arguments_key: ClassVar[str] = "arguments"
    closing: ClassVar[str] = ""

    def read_calls(self, reader: Reader, opening: str) -> Reading[None]:
        is_marked = bool(opening)
        opening += yield from reader.accept("[")
        opening += yield from reader.skip_space()
        if not (yield from self.read_first_call(reader, is_marked)):
            reader.emit("text", opening)
            if not (yield from self._pass_nameless_call(reader)):
                return
        while (yield from reader.accept(",", ";")):
            yield from reader.skip_space()
            is_read = yield from self._read_call(reader, is_marked)
            if not (is_read or (yield from self._pass_nameless_call(reader))):
                return
        yield from reader.accept("]")
        if self.closing:
            yield from reader.accept(self.closing, or_its_start=True)
        yield from reader.skip_space()

    def read_first_call(self, reader: Reader, is_marked: bool) -> Reading[bool]:
        """Consumes nothing unless it is a call. With no marker, only a known name makes one."""
        return self._read_call(reader, is_marked)

    def call_rule(self, grammar: Grammar, function: Mapping[str, Any]) -> str:
        head = f'{{"name": {literal(function["name"])}, "{self.arguments_key}": '
        return f'{literal(head)} {grammar.json_arguments(function)} "}}"'

    def _read_call(self, reader: Reader, is_marked: bool) -> Reading[bool]:
        if not (yield from reader.comes_next("{")):
            return False
        scanner, scanned = _ObjectScanner(), 0
        while not (head := _CALL_HEAD.match(reader.unread)):
            if (length := scanner.find_end(reader.unread[scanned:])) is not None:
                return _take_unusual_call(reader, scanned + length, is_marked)
            if reader.has_ended:
                return False
            scanned = len(reader.unread)
            yield
        if not (is_marked or head[1] in reader.functions):
            return False
        reader.take(head.end())
        yield from read_arguments(reader, head[1], self.markers)
        if not reader.is_in_call:
            yield from _read_object(reader, self.markers, _OPEN_OBJECT)
        return True

    def _pass_nameless_call(self, reader: Reader) -> Reading[bool]:
        """Emits as text an object that is no JSON, if its list has another call after it."""
        if not reader.unread.startswith("{") or (yield from _find_end(reader, "")) is not None:
            return False
        yield from reader.await_end()
        following = _NEXT_IN_LIST.search(reader.unread)
        if not following or reader.first_of(self.markers)[0] < following.start():
            return False
        reader.emit("text", reader.take(following.start()))
        return True


def read_arguments(reader: Reader, name: str, markers: Sequence[str]) -> Reading[None]:
    """Begins a call and streams its JSON object. If that is broken, it ends at a marker."""
    reader.begin_call(name)
    reader.is_in_call = not (yield from _read_object(reader, markers))


def _take_unusual_call(reader: Reader, length: int, is_marked: bool) -> bool:
    """Takes a whole object whose name is not first, or whose arguments are absent or a string."""
    try:
        call = json.loads(reader.unread[:length])
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        if not isinstance(arguments, str):
            arguments = literal(arguments or {})
        (f"{name}{arguments}").encode()  # JSON can spell a lone surrogate, which is no text.
    except (ValueError, RecursionError):
        return False
    if not (isinstance(name, str) and name and (is_marked or name in reader.functions)):
        return False
    reader.take(length)
    reader.begin_call(name)
    reader.emit("call", arguments)
    reader.is_in_call = False
    return True


def _read_object(reader: Reader, markers: Sequence[str], skipped: str = "") -> Reading[bool]:
    """Returns whether it was closed. Given the start of an object as `skipped`, it emits nothing.

    What looks like the next call may be an argument. It is held until the object's end shows which.
    """
    scanner, parts = _ObjectScanner(), [skipped]
    scanner.find_end(skipped)

    def take(length: int) -> None:
        parts.append(reader.take(length))
        reader.emit("call", "" if skipped else parts[-1])

    while True:
        length, found = reader.first_of((*markers, *_LIST_BREAKS))
        end = scanner.find_end(reader.unread[:length])
        take(length if end is None else end)
        if end is not None or (reader.has_ended and not found):
            return end is not None
        if found:
            break
        yield
    if (end := (yield from _find_end(reader, "".join(parts)))) is not None:
        take(end)
        return True
    yield from reader.await_end()
    following = _NEXT_IN_LIST.search(reader.unread)
    length = min(
        reader.first_of(tuple(markers))[0], following.start() if following else sys.maxsize
    )
    end = scanner.find_end(reader.unread[:length])
    take(length if end is None else end)
    return end is not None


def _find_end(reader: Reader, start: str) -> Reading[int | None]:
    """How much of the unread text completes the object begun by `start`. None if it is no JSON."""
    scanner, scanned = _ObjectScanner(), 0
    scanner.find_end(start)
    while (length := scanner.find_end(reader.unread[scanned:])) is None:
        if reader.has_ended:
            return None
        scanned = len(reader.unread)
        yield
    try:
        json.loads(start + reader.unread[: scanned + length], strict=False)
    except (ValueError, RecursionError):
        return None
    return scanned + length


class _ObjectScanner:
    """Finds where a JSON object ends, given its text in consecutive parts."""

    def __init__(self) -> None:
        self._depth = 0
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
