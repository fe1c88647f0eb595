"""The three shapes that logprobs take on the wire."""

import codecs
from collections.abc import Sequence
from typing import Any

from ropeway.core.results import TokenLogprob
from ropeway.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI writes for it.

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def chat_logprobs(tokenizer: Tokenizer, entries: Sequence[TokenLogprob]) -> dict[str, Any]:
    def describe(token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": token_text(tokenizer, token_id),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(tokenizer.token_bytes(token_id)),
        }

    content = [
        describe(entry.token_id, entry.logprob)
        | {"top_logprobs": [describe(*alternative) for alternative in entry.top]}
        for entry in entries
    ]
    return {"content": content, "refusal": None}


def prompt_logprobs(
    tokenizer: Tokenizer, entries: Sequence[TokenLogprob | None], top_count: int
) -> list[dict[str, Any] | None]:
    """vLLM's shape. A prompt token that is not among the likeliest has no known rank."""

    def describe(entry: TokenLogprob) -> dict[str, Any]:
        ranks = {token_id: rank for rank, (token_id, _) in enumerate(entry.top, start=1)}
        return {
            str(token_id): {
                "logprob": logprob,
                "rank": ranks.get(token_id),
                "decoded_token": token_text(tokenizer, token_id),
            }
            for token_id, logprob in _candidates(entry, top_count).items()
        }

    return [describe(entry) if entry else None for entry in entries]


class CompletionLogprobs:
    """Parallel lists, with each token's offset in the text. Call in the order of the text."""

    def __init__(self, tokenizer: Tokenizer, top_count: int) -> None:
        self._tokenizer = tokenizer
        self._top_count = top_count
        self._decoder = _Utf8Decoder("replace")
        self._offset = 0

    def of_prompt(
        self, text: str, token_ids: Sequence[int], entries: Sequence[TokenLogprob | None]
    ) -> dict[str, list[Any]]:
        offsets = [self._advance(self._tokenizer.token_bytes(token_id)) for token_id in token_ids]
        # A tokenizer may put a BOS or a space in front, which the text as given does not have.
        lead = max(0, self._offset - len(text))
        self._offset = len(text)
        return self._describe(token_ids, entries, [max(0, offset - lead) for offset in offsets])

    def of_output(self, entries: Sequence[TokenLogprob]) -> dict[str, list[Any]]:
        token_ids = [entry.token_id for entry in entries]
        offsets = [self._advance(self._tokenizer.visible_bytes(token_id)) for token_id in token_ids]
        return self._describe(token_ids, entries, offsets)

    def _advance(self, token_bytes: bytes) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(token_bytes))
        return start

    def _describe(
        self, token_ids: Sequence[int], entries: Sequence[TokenLogprob | None], offsets: list[int]
    ) -> dict[str, list[Any]]:
        return {
            "tokens": [token_text(self._tokenizer, token_id) for token_id in token_ids],
            "token_logprobs": [entry and max(entry.logprob, _LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        candidates = _candidates(entry, self._top_count)
        return {token_text(self._tokenizer, id_): value for id_, value in candidates.items()}


def _candidates(entry: TokenLogprob, top_count: int) -> dict[int, float]:
    """The likeliest tokens, and the actual one whether or not it is among them."""
    pairs = [*entry.top[:top_count], (entry.token_id, entry.logprob)]
    return {token_id: max(logprob, _LEAST_LOGPROB) for token_id, logprob in pairs}


def token_text(tokenizer: Tokenizer, token_id: int) -> str:
    """Part of a character is spelled out as OpenAI does, so that no two such tokens look alike."""
    token_bytes = tokenizer.token_bytes(token_id)
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
