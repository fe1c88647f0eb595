"""Describes a tokenizer to llguidance."""

import weakref
from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from ropeway.text.tokenizer import Tokenizer

# Text is tokenized behind this character, which merges with nothing, so that a SentencePiece
# tokenizer doesn't take it for the start of a sentence and add a space.
_LEAD = "\x02"


def index_vocabulary(
    tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]
) -> LLTokenizer:
    """llguidance keeps the GIL while it builds this, so it is given two short pieces of work.

    Reading `tokenizer.json` in one call would pause running streams three times as long.
    """
    source = TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, eos_token_ids))
    plain = LLTokenizer(source, eos_token=list(eos_token_ids), slices=[])
    return plain.with_slices(LLTokenizer.general_slices())


class _Vocabulary:
    """The attributes, and the call, that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer: Tokenizer = weakref.proxy(tokenizer)  # which keys the cache of this
        self.tokens = [tokenizer.token_bytes(token_id) for token_id in range(size)]
        self.eos_token_id = eos_token_ids[0]
        markers = {
            token_id
            for text, token_id in tokenizer.added_token_ids.items()
            if token_id < size and (text[:1] in "<[" or not tokenizer.visible_bytes(token_id))
        }
        self._special_ids = markers.union(eos_token_ids)
        self.special_token_ids = sorted(self._special_ids)
        self._id_of_byte = {data[0]: id_ for id_, data in enumerate(self.tokens) if len(data) == 1}
        self._lead_length = len(self._encode(""))

    def __call__(self, data: bytes) -> list[int]:
        """The tokens that a grammar's fixed text is written in. They spell it exactly."""
        token_ids = self._encode(data.decode())[self._lead_length :]
        spelled = b"".join(map(self._tokenizer.token_bytes, token_ids))
        if spelled == data and self._special_ids.isdisjoint(token_ids):
            return token_ids
        return [self._id_of_byte[byte] for byte in data]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(_LEAD + text, add_special_tokens=False)
