"""What the formats share whose calls are JSON: `{"name": ..., "arguments": {...}}`."""

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from ropeway.chat.formats.base import CallFormat
from ropeway.chat.formats.grammar import Grammar, literal
from ropeway.chat.formats.reader import Reader, Reading

_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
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
            return
        while (yield from reader.accept(",")) or (yield from reader.accept(";")):
            yield from reader.skip_space()
            if not (yield from _read_call(reader, is_marked)):
                return
        yield from reader.accept("]")
        if self.closing:
            yield from reader.accept(self.closing, or_its_start=True)
        yield from reader.skip_space()

    def read_first_call(self, reader: Reader, is_marked: bool) -> Reading[bool]:
        """Consumes nothing unless it is a call. With no marker, only a known name makes one."""
        return _read_call(reader, is_marked)

    def call_rule(self, grammar: Grammar, function: Mapping[str, Any]) -> str:
        head = f'{{"name": {literal(function["name"])}, "{self.arguments_key}": '
        return f'{literal(head)} {grammar.json_arguments(function)} "}}"'


def read_arguments(reader: Reader, head: re.Match[str]) -> Reading[None]:
    """Streams a call's JSON object. `head` matches what is unread before it, and has the name."""
    reader.take(head.end())
    reader.begin_call(head[1])
    reader.is_in_call = not (yield from _read_object(reader, _ObjectScanner(), is_emitted=True))


def _read_call(reader: Reader, is_marked: bool) -> Reading[bool]:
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
    yield from read_arguments(reader, head)
    yield from _read_object(reader, _ObjectScanner(depth=1), is_emitted=False)
    return True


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


def _read_object(reader: Reader, scanner: "_ObjectScanner", *, is_emitted: bool) -> Reading[bool]:
    """Returns whether the object was closed."""
    while True:
        length = scanner.find_end(reader.unread)
        text = reader.take(len(reader.unread) if length is None else length)
        if is_emitted:
            reader.emit("call", text)
        if length is not None or reader.has_ended:
            return length is not None
        yield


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
