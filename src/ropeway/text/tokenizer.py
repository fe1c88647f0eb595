"""Text to token ids and back."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import tokenizers

from ropeway.core.errors import ContextLengthError, InvalidRequestError
from ropeway.text.long_text import encode_ids
from ropeway.text.tokenizer_files import read_tokenizer_files

_QUICKLY_TOKENIZED_LENGTH = 100_000  # Characters; less is not worth a scan of the vocabulary.
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the rest in order from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(printable))
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + rank): byte for rank, byte in enumerate(others)
    }


_BYTE_OF_LETTER = _byte_level_alphabet()


class Tokenizer:
    """A byte-level or SentencePiece-style tokenizer, and its templates' source. Thread-safe.

    `named_tokens` maps names such as `eos_token` to their text, for the template to use.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str] | None = None,
        chat_template: str | None = None,
        tool_template: str | None = None,
    ) -> None:
        self.backend = backend
        self.named_tokens = dict(named_tokens or {})
        self._is_byte_level = "ByteLevel" in repr(backend.decoder)
        added_tokens = backend.get_added_tokens_decoder()
        self._special_ids = {id_ for id_, token in added_tokens.items() if token.special}
        self.special_token_texts = {added_tokens[id_].content for id_ in self._special_ids}
        self.added_token_ids = {token.content: id_ for id_, token in added_tokens.items()}
        """Markers such as `<tool_call>`, special or not, which are always one token."""
        self.chat_template = chat_template
        self.tool_template = tool_template or chat_template
        """For conversations with tools. A few checkpoints have a second template for those."""
        eos_token = self.named_tokens.get("eos_token")
        self.eos_token_id: int | None = backend.token_to_id(eos_token) if eos_token else None
        self.visible_bytes = functools.cache(self._visible_bytes)
        """What a token adds to an answer: its bytes, or none if it is a special token."""

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """A replica sends it to its router, without its caches."""
        parts = self.backend, self.named_tokens, self.chat_template, self.tool_template
        return type(self), parts

    @classmethod
    def from_folder(cls, path: Path) -> Self:
        """Raises `ModelLoadError` if the folder's tokenizer files are missing or damaged."""
        return cls(*read_tokenizer_files(path))

    def encode(
        self,
        text: str,
        max_model_len: int | None = None,
        *,
        add_special_tokens: bool = True,
        field: str = "prompt",
        backend: tokenizers.Tokenizer | None = None,
    ) -> list[int]:
        """The ids of a plain prompt, with the special tokens that the model expects around it.

        Megabytes of text take seconds to tokenize. Given `max_model_len`, text whose length alone
        rules it out raises `ContextLengthError` at once; the exact check is still the caller's.
        Errors blame `field`. Another `backend` must have the same vocabulary.
        """
        if max_model_len is not None and len(text) > _QUICKLY_TOKENIZED_LENGTH:
            fewest_tokens = len(text) // self._longest_token_length
            if fewest_tokens > max_model_len:
                raise ContextLengthError(fewest_tokens, max_model_len, field, at_least=True)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"`{field}` is not valid Unicode: {error}", field) from None
        return encode_ids(backend or self.backend, text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of a whole sequence, special tokens included."""
        # Unlike `decode`, the batch call releases the GIL, which millions of ids hold for seconds.
        texts: list[str] = self.backend.decode_batch([token_ids], skip_special_tokens=False)
        return texts[0]

    def token_bytes(self, token_id: int) -> bytes:
        """A token's UTF-8, which may be part of a character. Empty past the vocabulary's end."""
        token: str = self.backend.id_to_token(token_id) or ""
        if self._is_byte_level:
            if all(letter in _BYTE_OF_LETTER for letter in token):
                return bytes(_BYTE_OF_LETTER[letter] for letter in token)
            return token.encode()  # Added tokens are stored as plain text.
        if byte := _BYTE_FALLBACK_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace("▁", " ").encode()

    def _visible_bytes(self, token_id: int) -> bytes:
        return b"" if token_id in self._special_ids else self.token_bytes(token_id)

    @functools.cached_property
    def _longest_token_length(self) -> int:
        return max(map(len, self.backend.get_vocab()))
