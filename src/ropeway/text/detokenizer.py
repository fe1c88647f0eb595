"""Turns generated tokens into text, one at a time."""

from codecs import utf_8_decode
from collections.abc import Callable, Sequence

from ropeway.text.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3


class Detokenizer:
    """The text of one answer's tokens. It holds back half a character.

    It works on the tokens' bytes, so the answer continues its prompt exactly: a first space that
    decoding the answer alone would strip is kept. Special tokens give no text, unless
    `keep_special_tokens` is set.
    """

    __slots__ = ("_unfinished", "bytes_of")

    def __init__(
        self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int], *, keep_special_tokens: bool
    ) -> None:
        self.bytes_of: Callable[[int], bytes] = (
            tokenizer.token_bytes if keep_special_tokens else tokenizer.visible_bytes
        )
        # A prompt given as ids may end inside a character, which the answer then completes.
        tail = b"".join(map(self.bytes_of, prompt_token_ids[-_MAX_UNFINISHED_BYTES:]))
        self._unfinished = tail[utf_8_decode(tail, "replace", False)[1] :]

    def push(self, token_id: int) -> str:
        data = self._unfinished + self.bytes_of(token_id)
        text, used_bytes = utf_8_decode(data, "replace", False)
        self._unfinished = data[used_bytes:]
        return text

    def finish(self) -> str:
        """Returns U+FFFD for a character that was cut short."""
        text, self._unfinished = self._unfinished.decode(errors="replace"), b""
        return text
