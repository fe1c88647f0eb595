"""A reply's text as its tokens come, up to a stop string."""

from collections.abc import Sequence
from encodings.utf_8 import IncrementalDecoder

from ropeway.chat.formats import FORMATS
from ropeway.chat.reply_parser import ReplyParser
from ropeway.core.reply_format import ReplyFormat
from ropeway.text.stop_strings import StopStrings
from ropeway.text.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3
_PLAIN_TEXT = ReplyFormat()


class ReplyText:
    """One choice's text. It holds back half a character, and whatever may begin a stop string.

    It works on the tokens' bytes, so the reply continues its prompt exactly: a first space that
    decoding the reply alone would strip is kept.

    Stop strings apply to the answer, and can name special tokens that the text leaves out. One
    that is a token, or holds the thought's closing marker, applies to the reasoning as well.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int],
        stops: Sequence[str] = (),
        *,
        keep_special_tokens: bool = False,
        reply_format: ReplyFormat = _PLAIN_TEXT,
    ) -> None:
        self._tokenizer = tokenizer
        self._bytes_of = tokenizer.token_bytes if keep_special_tokens else tokenizer.visible_bytes
        self._utf8 = IncrementalDecoder("replace")
        # A prompt given as ids may end inside a character, which the reply then completes.
        self._utf8.decode(b"".join(map(self._bytes_of, prompt_token_ids[-_MAX_UNFINISHED_BYTES:])))
        thinking, name = reply_format.thinking, reply_format.call_format
        markers: tuple[str, ...] = (thinking.start, thinking.end) if thinking else ()
        if name and FORMATS[name].frames_text:  # A message's header is no part of the answer.
            markers += FORMATS[name].markers
        else:
            reply_format = ReplyFormat(thinking)
        self._sought = (*stops, *markers) if stops else ()
        self._parser = ReplyParser(reply_format) if stops and markers else None
        special = tokenizer.special_token_texts
        in_thought = {s for s in stops if s in special or (thinking and thinking.end in s)}
        self._matcher = StopStrings(stops, in_thought)
        self._may_stop = False
        self._undecided = ""
        self._pushed_length = self._released_length = 0
        self._unseen_spans: list[range] = []
        self.stop_string: str | None = None
        """The one that has ended the text."""

    def push(self, token_id: int, *, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show. Once true, `may_stop` must stay so."""
        text = self._utf8.decode(data := self._bytes_of(token_id))
        if not self._sought:
            return text
        if not data:
            text = self._unseen(token_id)
        self._may_stop = may_stop
        self._pushed_length += len(text)
        return self._release(*self._split(text))

    def finish(self) -> str:
        """Returns what was held back, with U+FFFD for a character that was cut short."""
        text, self._undecided = self._release("", self._undecided), ""
        if self.stop_string:
            return text
        return text + self._shown(self._matcher.finish()) + self._utf8.decode(b"", final=True)

    def _unseen(self, token_id: int) -> str:
        """What stands for a token that is not shown: its spelling, if that is looked for."""
        spelling = self._tokenizer.token_bytes(token_id).decode(errors="replace")
        if not (spelling and any(spelling in sought for sought in self._sought)):
            return ""
        self._unseen_spans.append(range(self._pushed_length, self._pushed_length + len(spelling)))
        return spelling

    def _split(self, text: str) -> tuple[str, str]:
        """What comes before the answer, and what is of it. It holds what may open a thought."""
        if self._parser is None:
            return "", text
        answer = "".join(
            new or "" for block, new in self._parser.push(text) if block.kind != "reasoning"
        )
        self._undecided += text
        if answer:
            answer += self._parser.held_text
            self._parser = None
        elif not self._parser.has_thought:
            return "", ""
        text, self._undecided = self._undecided, ""
        return text.removesuffix(answer), answer

    def _release(self, thought: str, answer: str) -> str:
        text = self._matcher.push(answer, thought) if self._may_stop else thought + answer
        self.stop_string = self._matcher.matched
        return self._shown(text)

    def _shown(self, text: str) -> str:
        start = self._released_length
        self._released_length = end = start + len(text)
        if spans := self._unseen_spans:
            text = "".join(c for i, c in enumerate(text, start) if not any(i in s for s in spans))
            self._unseen_spans = [span for span in spans if span.stop > end]
        return text
