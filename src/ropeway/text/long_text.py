"""Tokenizes a very long text in bounded memory.

`tokenizers` takes up to hundreds of bytes for each character of a call. So the text is read in
windows that overlap. Only the tokens near a window's edge can differ from those of the whole text,
and two windows are joined where they agree on a long run of tokens, away from both edges.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial

from tokenizers import Tokenizer

WINDOW_CHARACTERS = 128 << 10
_OVERLAP_CHARACTERS = 4096
_MIN_OVERLAP_TOKENS = 8


def encode_ids(backend: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    """The ids that `backend` gives for a text of any length."""
    if len(text) <= WINDOW_CHARACTERS:
        return _encode(backend, text, add_special_tokens)
    sample = backend.encode("a", add_special_tokens=add_special_tokens)
    of_text = [index for index, sequence in enumerate(sample.sequence_ids) if sequence == 0]
    token_ids: list[int] = sample.ids[: of_text[0]]
    shared: dict[int, int] = {}  # With one object for each id, the list is a fifth of the size.
    for ids in _in_windows(partial(_encode, backend), text):
        token_ids += map(shared.setdefault, ids, ids)
    token_ids += sample.ids[of_text[-1] + 1 :]
    return token_ids


def token_starts(backend: Tokenizer, text: str, added_ids: Collection[int]) -> Iterator[int]:
    """Where these added tokens are found in a text of any length, past any space they strip."""
    for start in range(0, len(text), WINDOW_CHARACTERS):
        end, first = start + WINDOW_CHARACTERS, max(0, start - _OVERLAP_CHARACTERS)
        window = text[first : end + _OVERLAP_CHARACTERS]
        [encoding] = backend.encode_batch([window], add_special_tokens=False)
        for id_, (left, right) in zip(encoding.ids, encoding.offsets, strict=True):
            if id_ in added_ids:
                position = first + right - len(window[left:right].lstrip())
                if start <= position < end:
                    yield position


def _encode(backend: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL, so running streams keep flowing.
    [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    token_ids: list[int] = encoding.ids
    return token_ids


def _in_windows(encode: Callable[[str], list[int]], text: str) -> Iterator[list[int]]:
    start, end, given_count = 0, WINDOW_CHARACTERS, 0
    window = encode(text[:end])
    while end < len(text):
        next_start, overlap = _overlap(encode, text, end, window)
        margin = len(overlap) // 4
        following = encode(text[next_start : next_start + WINDOW_CHARACTERS]) if overlap else []
        if overlap and following[: len(overlap) - margin] == overlap[:-margin]:
            middle = len(overlap) // 2
            yield window[given_count : len(window) - len(overlap) + middle]
            start, end = next_start, next_start + WINDOW_CHARACTERS
            window, given_count = following, middle
        else:
            end += end - start
            window = encode(text[start:end])
    yield window[given_count:]


def _overlap(
    encode: Callable[[str], list[int]], text: str, end: int, window: list[int]
) -> tuple[int, list[int]]:
    """Where the next window can start, and the ids from there to `end`: none if it cannot.

    A run of one letter, or of digits, is cut by where it began, so several starts are tried.
    """
    first = end - _OVERLAP_CHARACTERS
    for start in range(first, first + _OVERLAP_CHARACTERS // 16):
        ids = encode(text[start:end])
        if len(ids) < _MIN_OVERLAP_TOKENS:
            break
        settled = ids[len(ids) // 4 :]
        if window[-len(settled) :] == settled:
            return start, ids
    return end, []
