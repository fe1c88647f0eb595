"""A reply's text as its tokens come, up to a stop string."""

from collections.abc import Sequence

from ropeway.chat.reply_parser import ReplyParser
from ropeway.core.reply_format import ReplyFormat, Thinking
from ropeway.text.detokenizer import Detokenizer
from ropeway.text.stop_strings import StopStrings
from ropeway.text.tokenizer import Tokenizer


class ReplyText:
    """One choice's text. It holds back whatever may begin a stop string.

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
        thinking: Thinking | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(
            tokenizer, prompt_token_ids, keep_special_tokens=keep_special_tokens
        )
        self._sought = (*stops, thinking.start, thinking.end) if stops and thinking else stops
        self._parser = ReplyParser(ReplyFormat(thinking)) if stops and thinking else None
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
        text = self._detokenizer.push(token_id)
        if not self._sought:
            return text
        if not self._detokenizer.bytes_of(token_id):
            text = self._unseen(token_id)
        self._may_stop = may_stop
        self._pushed_length += len(text)
        return self._release(*self._split(text))

    def finish(self) -> str:
        """Returns what was held back, with U+FFFD for a character that was cut short."""
        text, self._undecided = self._release("", self._undecided), ""
        if self.stop_string:
            return text
        return text + self._shown(self._matcher.finish()) + self._detokenizer.finish()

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
            new or "" for block, new in self._parser.push(text) if block.kind == "text"
        )
        self._undecided += text
        if answer:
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
