"""Finds the first token at which a replayed answer leaves the recorded one, and words it."""

import json
from bisect import bisect_right
from codecs import getincrementaldecoder
from collections.abc import Callable, Sequence
from itertools import accumulate

from ropeway.core.results import Choice
from ropeway.verify.bodies import Difference

_QUOTED_LENGTH = 24
_LISTS_BY_TOKEN = {"token_ids", "logprobs"}


def first_difference(
    found: Sequence[Difference], choices: Sequence[Choice], spell: Callable[[int], bytes]
) -> str:
    """`choices` are the replayed ones. `spell` gives a token's bytes in their text."""

    def order(difference: Difference) -> tuple[int, float]:
        number, index = _locate(difference, choices, spell)
        return number, float("inf") if index is None else index

    first = min(found, key=order)
    number, index = _locate(first, choices, spell)
    recorded, replayed, before = first.recorded, first.replayed, ""
    if isinstance(recorded, str | None) and isinstance(replayed, str | None) and index is not None:
        shared = _shared_start(recorded or "", replayed or "")
        start = max(shared.rfind(" "), len(shared) - _QUOTED_LENGTH // 2, 0)  # at a word
        before = f"after {_quoted(shared[:start][-_QUOTED_LENGTH:])} " if start else ""
        recorded, replayed = ((text or "")[start:][:_QUOTED_LENGTH] for text in first[1:])
    values = f"{before}the record has {_quoted(recorded)}, but the model gives {_quoted(replayed)}"
    if index is None:
        return f"{first.field} differs: {values}."
    token_id = choices[number].token_ids[index]
    return f"token {index + 1} (id {token_id}) differs, in {first.field}: {values}."


def _locate(
    difference: Difference, choices: Sequence[Choice], spell: Callable[[int], bytes]
) -> tuple[int, int | None]:
    """The index of its choice, and of its token there, if it is a token's."""
    place, recorded, replayed = difference
    number = 0
    if place[0] == "choices" and len(place) > 1 and isinstance(place[1], int):
        number, place = place[1], place[2:]
    if not place or number >= len(choices) or not (token_ids := choices[number].token_ids):
        return len(choices), None
    last = len(token_ids) - 1
    if place[0] in _LISTS_BY_TOKEN:
        index = next((key for key in place if isinstance(key, int)), last)
        return number, min(index, last)
    if not isinstance(replayed, str):
        return number, None
    decoder = getincrementaldecoder("utf-8")("replace")
    pieces = [decoder.decode(spell(token_id)) for token_id in token_ids]
    written = "".join(pieces) + decoder.decode(b"", final=True)
    shared_length = len(_shared_start(recorded if isinstance(recorded, str) else "", replayed))
    is_first_part = written.startswith(replayed) or "reason" in str(place) or "think" in str(place)
    start = written.find(replayed) if is_first_part else written.rfind(replayed)
    if start < 0 or not (replayed or place[-1] == "text" or not written):
        return number, None
    ends = list(accumulate(map(len, pieces)))
    return number, min(bisect_right(ends, start + shared_length), last)


def _shared_start(text: str, other: str) -> str:
    pairs = enumerate(zip(text, other, strict=False))
    return text[: next((i for i, (a, b) in pairs if a != b), len(other))]


def _quoted(value: object) -> str:
    """Escaped, since a record's text must not drive the terminal."""
    text = repr(value) if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 8 * _QUOTED_LENGTH else text[: 8 * _QUOTED_LENGTH] + "..."
