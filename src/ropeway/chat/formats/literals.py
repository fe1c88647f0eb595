"""Reads arguments that are written much as Python's literals are, and streams them as JSON."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial

from ropeway.chat.formats.grammar import literal
from ropeway.chat.formats.parameters import Option, Parameters, typed_json
from ropeway.chat.formats.reader import Reader, Reading

_QUOTES_WITH_ESCAPES = ('"', "'")
_AFTER_VALUE = (",", ")", "]", "}")
_ENDS_VALUE = re.compile(r"\s*[,:)\]}]")
# Text that is JSON already, and holds no quote or break. Long runs of it make a file quick to read.
_JSON_TEXT = re.compile(r"""(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}|[^\\"'<)\x00-\x1f]|\)(?=[^,]))++""")
_OTHER_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|('))?")
_LONGEST_ESCAPE = len(r"\u0000")
_MAX_DEPTH = 64
_MAX_LOOKAHEAD = 256


class _BrokenCallError(Exception):
    """The arguments are malformed, or the reply ended in them."""


class LiteralReader:
    """Reads a format's calls. `breaks` are what may follow one, and `quotes` are its own.

    Some templates teach a model not to escape quotes. Given `after_argument`, a quote ends an
    argument only where that follows it.
    """

    def __init__(
        self,
        reader: Reader,
        breaks: Sequence[str],
        quotes: Sequence[str] = (),
        after_argument: re.Pattern[str] | None = None,
    ) -> None:
        self._reader = reader
        self._breaks = tuple(breaks)
        self._quotes = (*quotes, *_QUOTES_WITH_ESCAPES)
        self._after_argument = after_argument
        self._emit = partial(reader.emit, "call")

    def read_call(self, name: str, equals: str, closing: str) -> Reading[None]:
        """Reads through `closing`. What is broken is passed on as it is, up to a break."""
        reader = self._reader
        reader.begin_call(name)
        parameters = Parameters(reader.functions.get(name, {}))
        try:
            yield from self._items("{}", closing, lambda: self._member(equals, parameters, 0))
        except _BrokenCallError:
            yield from reader.pass_until(self._emit, *self._breaks)
        else:
            reader.is_in_call = False

    def _items(
        self, brackets: str, closing: str, read_item: Callable[[], Reading[None]]
    ) -> Reading[None]:
        reader, separator = self._reader, ""
        self._emit(brackets[0])
        while not (yield from reader.accept(closing)):
            self._emit(separator)
            yield from read_item()
            if not ((yield from reader.comes_next(closing)) or (yield from reader.accept(","))):
                raise _BrokenCallError
            separator = ", "
        self._emit(brackets[1])

    def _member(self, equals: str, parameters: Parameters | None, depth: int) -> Reading[None]:
        if quote := (yield from self._reader.accept(*self._quotes)).strip():
            key = yield from self._whole_string(quote)
        else:
            key = literal((yield from self._word(equals)))
        if not (yield from self._reader.accept(equals)):
            self._emit(key)
            raise _BrokenCallError
        self._emit(f"{key}: ")
        yield from self._value(parameters.of(json.loads(key)) if parameters else (), depth)

    def _value(self, options: Sequence[Option], depth: int) -> Reading[None]:
        if depth > _MAX_DEPTH:
            raise _BrokenCallError
        opening = (yield from self._reader.accept("{", "[", "(", *self._quotes)).strip()
        if opening == "{":
            yield from self._items("{}", "}", lambda: self._member(":", None, depth + 1))
        elif opening in ("[", "("):
            closing = "]" if opening == "[" else ")"
            yield from self._items("[]", closing, lambda: self._value((), depth + 1))
        elif not opening:
            word = yield from self._word()
            is_null = word in ("None", "null")
            self._emit("null" if is_null else typed_json(word, options) or literal(word))
        elif options and not any("string" in option["type"] for option in options):
            text = yield from self._whole_string(opening)
            self._emit(typed_json(json.loads(text), options) or text)
        else:
            yield from self._string(opening, self._emit, None if depth else self._after_argument)

    def _word(self, *ends: str) -> Reading[str]:
        parts: list[str] = []
        end = yield from self._reader.pass_until(parts.append, *ends, *_AFTER_VALUE, *self._breaks)
        word = "".join(parts).strip()
        if not (end and word):
            self._emit(word)
            raise _BrokenCallError
        return word

    def _whole_string(self, quote: str) -> Reading[str]:
        parts: list[str] = []
        try:
            yield from self._string(quote, parts.append)
        except _BrokenCallError:
            self._emit("".join(parts))
            raise
        return "".join(parts)

    def _string(
        self, quote: str, write: Callable[[str], None], follower: re.Pattern[str] | None = None
    ) -> Reading[None]:
        """Writes it as JSON."""
        reader, has_escapes = self._reader, quote in _QUOTES_WITH_ESCAPES
        stops = (quote, *self._breaks, *["\\"] * has_escapes)
        closing = re.compile(rf"(?:[^\\{quote}]|\\.)*+{quote}", re.DOTALL)
        if not has_escapes:
            closing = re.compile(f".*?{re.escape(quote)}", re.DOTALL)

        def write_text(text: str) -> None:
            write(literal(text)[1:-1])

        write('"')
        while stop := (yield from reader.pass_until(write_text, *stops)):
            if stop == "\\":
                write((yield from self._escape()))
                continue
            if stop == quote and (not follower or (yield from self._follows(follower, len(quote)))):
                reader.take(len(quote))
                return write('"')
            if stop != quote:  # A break is text only in a string that goes on to a proper end.
                while not (rest := closing.match(reader.unread)) and not reader.has_ended:
                    yield
                if not (rest and (yield from self._follows(_ENDS_VALUE, rest.end()))):
                    break
            write_text(reader.take(len(stop)))  # That, or a quote with no backslash.
        raise _BrokenCallError

    def _follows(self, pattern: re.Pattern[str], start: int) -> Reading[bool]:
        """Whether it matches at `start`, or the reply ends there."""
        reader, end = self._reader, start + _MAX_LOOKAHEAD
        while not (found := pattern.match(reader.unread, start, end)) and len(reader.unread) < end:
            if reader.has_ended:
                return not reader.unread[start:].strip(" )")
            yield
        return bool(found)

    def _escape(self) -> Reading[str]:
        """Reads on from a backslash. As in Python, one that begins no escape stands for itself."""
        reader = self._reader
        while len(reader.unread) < _LONGEST_ESCAPE and not reader.has_ended:
            yield
        if run := _JSON_TEXT.match(reader.unread):
            return reader.take(run.end())
        escape = _OTHER_ESCAPE.match(reader.unread)
        assert escape
        reader.take(escape.end())
        byte, apostrophe = escape.groups()
        return apostrophe or (rf"\u00{byte}" if byte else r"\\")
