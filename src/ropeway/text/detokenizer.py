"""Turns generated tokens into text, one at a time."""

from codecs import utf_8_decode
from collections.abc import Callable, Sequence

from ropeway.chat.thought import Thought
from ropeway.core.reply_format import THINK_END, THINK_START, Thinking
from ropeway.text.stop_strings import StopStrings
from ropeway.text.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3


class OutputText:
    """One request's answer. It holds back half a character, and whatever may begin a stop string.

    It works on the tokens' bytes, so the answer continues its prompt exactly: a first space that
    decoding the answer alone would strip is kept. Special tokens give no text, unless
    `keep_special_tokens` is set.
    """

    __slots__ = ("_stops", "_unfinished", "_visible_bytes", "stop_string")

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int],
        stop_strings: Sequence[str] = (),
        *,
        keep_special_tokens: bool = False,
        thinking: Thinking = Thinking.NO,
    ) -> None:
        self._visible_bytes: Callable[[int], bytes] = (
            tokenizer.token_bytes if keep_special_tokens else tokenizer.visible_bytes
        )
        self._stops = _ReplyStops(tokenizer, stop_strings, thinking) if stop_strings else None
        self.stop_string: str | None = None
        """The one that has ended the text."""
        # A prompt given as ids may end inside a character, which the answer then completes.
        tail = b"".join(map(self._visible_bytes, prompt_token_ids[-_MAX_UNFINISHED_BYTES:]))
        self._unfinished = tail[utf_8_decode(tail, "replace", False)[1] :]

    def push(self, token_id: int, *, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show. Once true, `may_stop` must stay so."""
        token_bytes = self._visible_bytes(token_id)
        data = self._unfinished + token_bytes
        text, used_bytes = utf_8_decode(data, "replace", False)
        self._unfinished = data[used_bytes:]
        if self._stops is None:
            return text
        text = self._stops.push(text if token_bytes else self._stops.unseen(token_id), may_stop)
        self.stop_string = self._stops.matcher.matched
        return text

    def finish(self) -> str:
        """Returns what was held back, with U+FFFD for a character that was cut short."""
        text, self._unfinished = self._unfinished.decode(errors="replace"), b""
        if self._stops is None:
            return text
        text = self._stops.finish(text)
        self.stop_string = self._stops.matcher.matched
        return text


class _ReplyStops:
    """Stop strings apply to the answer, and can name special tokens that the text leaves out.

    One that is a token, or holds `</think>`, applies to the reasoning as well.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], thinking: Thinking) -> None:
        self._tokenizer = tokenizer
        self._sought = stops if thinking is Thinking.NO else (*stops, THINK_START, THINK_END)
        self._thought = Thought(thinking)
        special = [s for s in stops if s in tokenizer.special_token_texts]
        self.matcher = StopStrings(stops, {*special, *(s for s in stops if THINK_END in s)})
        self._may_stop = False
        self._pushed_length = self._released_length = 0
        self._unseen_spans: list[range] = []

    def unseen(self, token_id: int) -> str:
        """What to push for a token that is not shown: its spelling, if that is looked for."""
        spelling = self._tokenizer.token_bytes(token_id).decode(errors="replace")
        if not (spelling and any(spelling in sought for sought in self._sought)):
            return ""
        self._unseen_spans.append(range(self._pushed_length, self._pushed_length + len(spelling)))
        return spelling

    def push(self, text: str, may_stop: bool) -> str:
        self._may_stop = may_stop
        self._pushed_length += len(text)
        return self._release(*self._thought.split(text))

    def finish(self, last_text: str) -> str:
        text = self._release("", self._thought.finish())
        return (
            text if self.matcher.matched else text + self._shown(self.matcher.finish()) + last_text
        )

    def _release(self, thought: str, answer: str) -> str:
        return self._shown(
            self.matcher.push(answer, thought) if self._may_stop else thought + answer
        )

    def _shown(self, text: str) -> str:
        start = self._released_length
        self._released_length = end = start + len(text)
        if spans := self._unseen_spans:
            text = "".join(c for i, c in enumerate(text, start) if not any(i in s for s in spans))
            self._unseen_spans = [span for span in spans if span.stop > end]
        return text
