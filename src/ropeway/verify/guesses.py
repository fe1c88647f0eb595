"""Guesses a choice's next tokens from its recorded answer. A wrong guess only costs time."""

import math
from collections.abc import Callable, Sequence

from ropeway.text.tokenizer import Tokenizer

_MOST_GUESSES = 256
_GUESSES_WHEN_LOST = 3
# A step costs about this many tokens besides its own, and a wrong guess wastes half of the step.
_STEP_COST_TOKENS = 8
_PRIOR_RUN_TOKENS = 256
_BYTES_PER_GUESS = 12
_LANDMARK_BYTES = 8
# It merges with nothing, and keeps a SentencePiece tokenizer from adding a space.
_LEAD = "\x02"


class Guesser:
    """Follows the model's tokens through a recorded text, and tokenizes what comes next there.

    The text need not tokenize as it was generated, and may lack markers that the model wrote.
    `token_ids` are the recorded ones, if any. `spell` gives a token's bytes in the text.
    """

    def __init__(
        self,
        text: str,
        token_ids: Sequence[int],
        tokenizer: Tokenizer,
        spell: Callable[[int], bytes],
    ) -> None:
        self._text = text.encode(errors="replace")
        self._token_ids = token_ids
        self._tokenizer = tokenizer
        self._spell = spell
        self._offset_bytes = 0
        self._recent = b""
        self._is_lost = False
        self._token_count = self._miss_count = 0

    def guess(self, room: int) -> list[int]:
        if self._token_ids:
            return list(self._token_ids[self._token_count :][: min(room, _MOST_GUESSES)])
        count = min(room, _GUESSES_WHEN_LOST if self._is_lost else self._best_count())
        ahead = self._text[self._offset_bytes :][: count * _BYTES_PER_GUESS]
        text, encode = ahead.decode(errors="ignore"), self._tokenizer.encode
        token_ids = encode(text, add_special_tokens=False)
        if token_ids and not ahead.startswith(self._tokenizer.token_bytes(token_ids[0])):
            lead_length = len(encode(_LEAD, add_special_tokens=False))
            token_ids = encode(_LEAD + text, add_special_tokens=False)[lead_length:]
        return token_ids[:count]

    def follow(self, token_id: int, *, is_miss: bool) -> None:
        """Takes the model's next token. `is_miss` says that another had been guessed."""
        if self._token_ids and token_id not in self._token_ids[self._token_count :][:1]:
            self._token_ids = ()
        self._token_count += 1
        self._miss_count += is_miss and not self._is_lost
        spelled = self._spell(token_id)
        self._recent = (self._recent + spelled)[-_LANDMARK_BYTES:]
        if self._text.startswith(spelled, self._offset_bytes):
            self._offset_bytes += len(spelled)
            self._is_lost = False
            return
        found = -1
        if len(self._recent) == _LANDMARK_BYTES:
            found = self._text.find(self._recent, max(0, self._offset_bytes - _LANDMARK_BYTES))
            found = self._text.rfind(self._recent) if found < 0 else found
        self._is_lost = found < 0
        if not self._is_lost:
            self._offset_bytes = found + _LANDMARK_BYTES

    def _best_count(self) -> int:
        run_tokens = (self._token_count + _PRIOR_RUN_TOKENS) / (self._miss_count + 1)
        return min(math.isqrt(int(2 * _STEP_COST_TOKENS * run_tokens)), _MOST_GUESSES)
