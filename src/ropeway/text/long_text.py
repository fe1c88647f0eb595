"""Tokenizes a very long text in bounded memory.

`tokenizers` takes hundreds of bytes for each character of a call. So the text is read in windows
that overlap. Only the tokens near a window's edge can differ from those of the whole text, and two
windows are joined where they agree on a long run of tokens, away from both edges.
"""

from bisect import bisect_left
from typing import Any, NamedTuple

WINDOW_CHARACTERS = 128 << 10
_OVERLAP_CHARACTERS = 4096


class _Window(NamedTuple):
    start: int
    end: int
    encoding: Any

    def first_token_from(self, position: int) -> int:
        """The index of the first token that begins at this position of the text, or later."""
        return bisect_left(range(len(self.encoding)), position, key=self.start_of)

    def start_of(self, index: int) -> int:
        start: int = self.start + self.encoding.token_to_chars(index)[0]
        return start

    def run(self, start: int, end: int) -> tuple[int, list[tuple[int, int]]]:
        """The tokens that begin in this range: the first's index, and each one's start and id."""
        first, last = self.first_token_from(start), self.first_token_from(end)
        ids = self.encoding.ids[first:last]
        return first, list(zip(map(self.start_of, range(first, last)), ids, strict=True))


def encode_ids(backend: Any, text: str, *, add_special_tokens: bool) -> list[int]:
    """The ids that a `tokenizers.Tokenizer` gives for a text of any length."""
    if len(text) <= WINDOW_CHARACTERS:
        # Unlike `encode`, the batch calls release the GIL, so running streams keep flowing.
        [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        return token_ids
    sample = backend.encode("a", add_special_tokens=add_special_tokens)
    of_text = [index for index, sequence in enumerate(sample.sequence_ids) if sequence == 0]
    before, after = sample.ids[: of_text[0]], sample.ids[of_text[-1] + 1 :]
    return [*before, *_encode_in_windows(backend, text), *after]


def _encode_in_windows(backend: Any, text: str) -> list[int]:
    def read(start: int, length: int) -> _Window:
        [encoding] = backend.encode_batch([text[start : start + length]], add_special_tokens=False)
        return _Window(start, start + length, encoding)

    def take(ids: list[int]) -> None:
        token_ids.extend(map(shared.setdefault, ids, ids))

    token_ids: list[int] = []
    shared: dict[int, int] = {}  # One object for each id, which is a fifth of the memory.
    window, taken_count = read(0, WINDOW_CHARACTERS), 0
    while window.end < len(text):
        seam = window.end - _OVERLAP_CHARACTERS * 2 // 3, window.end - _OVERLAP_CHARACTERS // 3
        seam_index, expected = window.run(*seam)
        # From a token's start, so that a run of one letter or of digits is cut in the same places.
        # A tokenizer that puts a space in front shifts those, and one of the next starts undoes it.
        index = window.first_token_from(window.end - _OVERLAP_CHARACTERS)
        starts = range(window.start_of(index), seam[0])[:64] if expected else range(0)
        for start in starts:
            if read(start, window.end - start).run(*seam)[1] == expected:
                following = read(start, WINDOW_CHARACTERS)
                following_index, found = following.run(*seam)
                break
        else:
            found = None
        if found == expected:
            take(window.encoding.ids[taken_count:seam_index])
            window, taken_count = following, following_index
        else:
            window = read(window.start, 2 * (window.end - window.start))
    take(window.encoding.ids[taken_count:])
    return token_ids
