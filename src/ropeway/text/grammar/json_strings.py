"""Writes the Lark terminals of JSON strings, in which any character may be spelled as an escape."""

import re
import sys
from functools import cache, lru_cache

import numpy as np

_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', ['"', r"\\", r"\/", *"bfnrt"], strict=True))
_ANY_CHARACTER = (
    r'([^"\\\x00-\x1F]|\\["\\\/bfnrt]'
    r"|\\u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2})"
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))"
)
_PIECE = re.compile(
    r"(?P<operator>\((?:\?:|(?!\?))|[)|]|(?:[*+?]|\{\d+,?\d*\})\??)"
    r"|(?P<anchor>[$^])"
    r"|(?P<atom>\[\^?(?!\])(?:\\[^pP]|(?!&&|~~|--|\|\|)[^\]\[\\])*\]|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}"
    r"|\\[dDwWsSnrtf\W]|[^\\\[({])"
)
# JSON Schema's \d and \w are ASCII, and its \s is not.
_ASCII_CLASSES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "_0-9A-Za-z",
    r"\W": r"\x00-/:-@\[-^`{-\U0010ffff",
}
_MAX_PIECES = 2000  # each becomes up to some hundred characters
_RAW = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, sys.maxunicode))

_Ranges = list[tuple[int, int]]


def string_terminal(min_length: int = 0, max_length: int | None = None) -> str:
    return f'/"{_ANY_CHARACTER}{{{min_length},{"" if max_length is None else max_length}}}"/'


def spellings_terminal(text: str) -> str:
    """Every way to write this one string."""
    return f'/"{"".join(_spellings([(ord(each), ord(each))]) for each in text)}"/'


def pattern_terminal(pattern: str) -> str | None:
    """The strings in which `pattern` is found. None if it uses more than the common syntax."""
    pieces = list(_PIECE.finditer(pattern))
    if "".join(piece[0] for piece in pieces) != pattern or len(pieces) > _MAX_PIECES:
        return None
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in pieces:
        text = piece[0]
        depth += (text[0] == "(") - (text == ")")
        if text == "|" and not depth:
            branches.append([])
        elif piece["atom"]:
            branches[-1].append(_atom_spellings(text))
        else:  # a lazy repeat matches the same strings
            branches[-1].append(text if text[0] == "(" else text[0] + text[1:].removesuffix("?"))
    bodies = []
    for branch in branches:
        rest = f"{_ANY_CHARACTER}*"
        body = branch[1:] if branch[:1] == ["^"] else [rest, *branch]
        body = body[:-1] if body[-1:] == ["$"] else [*body, rest]
        if {"^", "$", "()"}.intersection(body):
            return None
        bodies.append("".join(body))
    return f'/"({"|".join(bodies)})"/'


@lru_cache(256)
def _atom_spellings(atom: str) -> str:
    return _spellings(_ranges_of(atom))


def _ranges_of(atom: str) -> _Ranges:
    if len(atom) == 1 and atom != ".":
        return [(ord(atom), ord(atom))]
    ranges: _Ranges = []
    spelled_out = re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), atom)
    if atom in _ASCII_CLASSES:
        spelled_out = f"[{spelled_out}]"
    try:
        runs = re.compile(f"{spelled_out}+").finditer(_first_plane_and_one_more())
    except re.error:
        return []
    for run in runs:
        ranges.append((run.start(), sys.maxunicode if run.end() > 0x10000 else run.end() - 1))
    return [] if max(atom) > "\uffff" else ranges


@cache
def _first_plane_and_one_more() -> str:
    """The last stands for all later planes, which a class that names none of them treats alike."""
    return np.arange(0x10001, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _spellings(ranges: _Ranges) -> str:
    """A group that matches one character of these, written in any way."""
    raw = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in _within(ranges, *_RAW))
    options = [f"[{raw}]"] if raw else []
    options += [
        rf"\\{letter}"
        for character, letter in _SHORT_ESCAPES.items()
        if any(low <= ord(character) <= high for low, high in ranges)
    ]
    for low, high in _within(ranges, (0, 0xD7FF), (0xE000, 0xFFFF)):
        options.append(_escapes(low, high))
    for low, high in _within(ranges, (0x10000, sys.maxunicode)):  # one character, or all
        (first, second), (last_first, last_second) = (
            divmod(each - 0x10000, 0x400) for each in (low, high)
        )
        options.append(
            _escapes(0xD800 + first, 0xD800 + last_first)
            + _escapes(0xDC00 + second, 0xDC00 + last_second)
        )
    return f"({'|'.join(options)})"


def _within(ranges: _Ranges, *limits: tuple[int, int]) -> _Ranges:
    cut = [(max(low, start), min(high, end)) for low, high in ranges for start, end in limits]
    return [(low, high) for low, high in cut if low <= high]


def _escapes(low: int, high: int) -> str:
    """`\\uXXXX` for a range, in the widest blocks that are aligned."""
    blocks = []
    while low <= high:
        free = max(n for n in range(4) if low % 16**n == 0 and low + 16**n - 1 <= high)
        first = low // 16**free % 16
        count = min(16 - first, (high + 1 - low) // 16**free)
        digits = "0123456789abcdef"[first : first + count]
        blocks.append(f"{low:04x}"[: 3 - free] + f"[{digits}]" + "[0-9a-f]" * free)
        low += count * 16**free
    return rf"\\u(?i:{'|'.join(blocks)})"
