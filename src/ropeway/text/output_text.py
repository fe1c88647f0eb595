"""Turns generated tokens into text, one at a time."""

from codecs import utf_8_decode
from collections.abc import Callable, Sequence

from ropeway.text.stop_strings import StopStrings
from ropeway.text.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3


class OutputText:
    """One request's answer. It holds back half a character, and whatever may begin a stop string.

    It works on the tokens' bytes, so the answer continues its prompt exactly: a first space that
    decoding the answer alone would strip is kept. Special tokens give no text, unless
    `keep_special_tokens` is set.
    """

    __slots__ = ("_stop_strings", "_unfinished", "_visible_bytes", "stopped")

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int],
        stop_strings: Sequence[str] = (),
        *,
        keep_special_tokens: bool = False,
    ) -> None:
        self._visible_bytes: Callable[[int], bytes] = (
            tokenizer.token_bytes if keep_special_tokens else tokenizer.visible_bytes
        )
        self._stop_strings = StopStrings(stop_strings) if stop_strings else None
        self.stopped = False
        # A prompt given as ids may end inside a character, which the answer then completes.
        tail = b"".join(map(self._visible_bytes, prompt_token_ids[-_MAX_UNFINISHED_BYTES:]))
        self._unfinished = tail[utf_8_decode(tail, "replace", False)[1] :]

    def push(self, token_id: int) -> str:
        """Returns the text that is now safe to show."""
        data = self._unfinished + self._visible_bytes(token_id)
        text, used_bytes = utf_8_decode(data, "replace", False)
        self._unfinished = data[used_bytes:]
        if self._stop_strings is None:
            return text
        text = self._stop_strings.push(text)
        self.stopped = self._stop_strings.stopped
        return text

    def finish(self) -> str:
        """Returns what was held back, with U+FFFD for a character that was cut short."""
        text, self._unfinished = self._unfinished.decode(errors="replace"), b""
        if self._stop_strings is None:
            return text
        return "" if self.stopped else self._stop_strings.finish() + text
