"""Follows a reply's thought, and says which tokens close it once its budget is spent."""

from codecs import getincrementaldecoder

from ropeway.chat.reply_parser import ReplyParser
from ropeway.core.reply_format import ReplyFormat
from ropeway.text.tokenizer import Tokenizer


class ThinkingBudget:
    """One choice's count of reasoning tokens. What it forces depends on that choice's tokens alone.

    A character is finished first, since a grammar allows no marker in the middle of one. A call in
    the thought counts like any other text: until the reply ends, nothing tells it from a draft.
    """

    def __init__(self, token_count: int, reply_format: ReplyFormat, tokenizer: Tokenizer) -> None:
        assert reply_format.thinking
        self.is_over = False
        """Whether the answer has begun, after a thought or without one."""
        self._tokens_left = token_count
        self._tokenizer = tokenizer
        self._closing = tokenizer.encode(reply_format.thinking.end, add_special_tokens=False)
        self._closed_count = 0
        """How many of the closing tokens the reply ends in."""
        self._decoder = getincrementaldecoder("utf-8")("replace")
        self._parser = ReplyParser(ReplyFormat(reply_format.thinking))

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
        parser = self._parser
        was_thinking = parser.is_thinking
        parser.push(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        self.is_over = not parser.is_thinking and (parser.has_thought or bool(parser.blocks))
        if not was_thinking:
            return
        self._tokens_left -= 1
        goes_on = token_id == self._closing[self._closed_count]
        count = self._closed_count + 1 if goes_on else int(token_id == self._closing[0])
        self._closed_count = count % len(self._closing)
