"""Follows a reply's thought, and says which tokens close it once its budget is spent."""

from codecs import getincrementaldecoder
from dataclasses import replace

from ropeway.chat.reply_parser import ReplyParser
from ropeway.core.reply_format import ReplyFormat, Thinking
from ropeway.text.tokenizer import Tokenizer


class ThinkingBudget:
    """One choice's count of reasoning tokens. What it forces depends on that choice's tokens alone.

    A character is finished first, since a grammar allows no marker in the middle of one. So is a
    call that opens in the thought, since it may be the reply's last word.
    """

    def __init__(self, token_count: int, reply_format: ReplyFormat, tokenizer: Tokenizer) -> None:
        assert reply_format.thinking
        self.is_over = False
        """Whether the answer has begun, after a thought or without one."""
        self._format = reply_format
        self._thinking = reply_format.thinking
        self._has_begun = reply_format.thinking.is_begun
        self._tokens_left = token_count
        self._tokenizer = tokenizer
        self._closing = tokenizer.encode(reply_format.thinking.end, add_special_tokens=False)
        self._closed_count = 0
        """How many of the closing tokens the reply ends in."""
        self._decoder = getincrementaldecoder("utf-8")("replace")
        self._parser = ReplyParser(reply_format)
        self._recent = ""

    @property
    def forced_token_id(self) -> int | None:
        """The token that must come next, if any."""
        is_spent = self._parser.is_thinking and self._tokens_left <= 0
        is_in_character = bool(self._decoder.getstate()[0])
        return self._closing[self._closed_count] if is_spent and not is_in_character else None

    @property
    def free_token_count(self) -> int:
        """How many of the next tokens are sure not to be forced."""
        return max(self._tokens_left, int(self.forced_token_id is None))

    def push(self, token_id: int) -> None:
        text = self._decoder.decode(self._tokenizer.token_bytes(token_id))
        parser, end = self._parser, self._thinking.end
        was_thinking = parser.is_thinking
        parser.push(text)
        if not self._has_begun:
            self._has_begun = parser.has_thought
            self.is_over = not parser.is_thinking and (parser.has_thought or bool(parser.blocks))
            return
        self._tokens_left -= 1
        goes_on = token_id == self._closing[self._closed_count]
        count = self._closed_count + 1 if goes_on else int(token_id == self._closing[0])
        self._closed_count = count % len(self._closing)
        self._recent = self._recent[-len(end) :] + text
        if end in self._recent:
            self.is_over = True
        elif was_thinking and not parser.is_thinking:  # A call has opened.
            self._read_on_as(None)
        elif parser.blocks and parser.blocks[-1].kind == "text":  # It was only a draft.
            self._read_on_as(replace(self._thinking, is_begun=True))

    def _read_on_as(self, thinking: Thinking | None) -> None:
        held_text = self._parser.held_text
        self._parser = ReplyParser(replace(self._format, thinking=thinking))
        self._parser.push(held_text)
