"""The way in for embedders and rerankers: from texts to a `PoolingRequest`."""

from array import array
from collections.abc import Sequence
from itertools import groupby

from ropeway.core.errors import InvalidRequestError, refusal
from ropeway.core.pooling import EncodedText, PoolingRequest
from ropeway.core.priority import Priority
from ropeway.core.request import is_id_list
from ropeway.models.language_model import LanguageModel, Pooler, Task

# Of a long text only a start is tokenized, which is enough once it has this many tokens to spare.
_SPARE_TOKENS = 128
_CHARACTERS_PER_TOKEN = 8


def prepare_embedding(
    model: LanguageModel,
    inputs: Sequence[str | Sequence[int]],
    *,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    truncate_to: int | None = None,
    priority: Priority = Priority.NORMAL,
) -> PoolingRequest:
    """Token ids are taken as they are. Raises `InvalidRequestError`, and is slow for long input."""
    pooler = _require_pooler(model, "embedding")
    if dimensions is not None and not (type(dimensions) is int and 0 < dimensions <= pooler.width):
        raise refusal("dimensions", f"must be an integer from 1 to {pooler.width}")
    if prompt_name is not None and prompt_name not in pooler.prompts:
        names = ", ".join(pooler.prompts) or "none"
        raise refusal("prompt_name", f"must be one of this model's prompts. It has: {names}")
    prompt = pooler.prompts.get(prompt_name or pooler.default_prompt_name or "", "")
    encoder = _TextEncoder(model, pooler, "input", truncate_to, is_pair=False)
    unpooled_count = 0
    if prompt and not pooler.pools_prompt:
        unpooled_count = encoder.opening_count + len(encoder.tokenize(prompt)[0])
    texts = [
        encoder.join(index, encoder.tokenize(prompt + given), unpooled_count=unpooled_count)
        if isinstance(given, str)
        else encoder.check_ids(index, given)
        for index, given in enumerate(inputs)
    ]
    return _request(texts, priority, dimensions)


def prepare_reranking(
    model: LanguageModel,
    query: str,
    documents: Sequence[str],
    *,
    truncate_to: int | None = None,
    priority: Priority = Priority.NORMAL,
) -> PoolingRequest:
    """As `prepare_embedding`. Truncation cuts the longer of the query and a document first."""
    pooler = _require_pooler(model, "reranking")
    if not isinstance(query, str):
        raise refusal("query", "must be a string")
    if not all(isinstance(document, str) for document in documents):
        raise refusal("documents", "must be strings")
    encoder = _TextEncoder(model, pooler, "documents", truncate_to, is_pair=True)
    first = encoder.tokenize(pooler.prompts.get(pooler.default_prompt_name or "", "") + query)
    texts = [encoder.join(i, first, encoder.tokenize(text)) for i, text in enumerate(documents)]
    return _request(texts, priority)


def _require_pooler(model: LanguageModel, task: Task) -> Pooler:
    model.require_task(task)
    assert model.pooler
    return model.pooler


def _request(
    texts: list[EncodedText], priority: Priority, dimensions: int | None = None
) -> PoolingRequest:
    request = PoolingRequest(texts=texts, dimensions=dimensions, priority=priority, max_tokens=0)
    request.validate_options()
    return request


class _TextEncoder:
    """Tokenizes one request's texts, fits them to the limit and adds the special tokens."""

    def __init__(
        self,
        model: LanguageModel,
        pooler: Pooler,
        field: str,
        truncate_to: int | None,
        *,
        is_pair: bool,
    ) -> None:
        self._model, self._pooler, self._field = model, pooler, field
        self._truncates = truncate_to is not None
        self._limit = min(truncate_to or model.max_model_len, model.max_model_len)
        # Where the tokenizer puts its special tokens: runs of those, and the texts' numbers.
        sample = model.tokenizer.backend.encode("a", "a" if is_pair else None)
        tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        self._layout = [
            (number, type_id, [] if number is not None else [token[2] for token in run])
            for (number, type_id), run in groupby(tokens, lambda token: token[:2])
        ]
        self.opening_count = len(self._layout[0][2])
        self._special_count = sum(len(ids) for *_, ids in self._layout)
        if self._limit <= self._special_count:
            raise refusal(field, f"cannot fit in {self._limit} tokens, beside the special ones")

    def tokenize(self, text: str) -> tuple[list[int], bool]:
        """Its ids, or enough of them to be past the limit, and whether they are all."""
        text = text.lower() if self._pooler.lowercases else text
        tokenizer, enough = self._model.tokenizer, self._limit + _SPARE_TOKENS
        length = enough * _CHARACTERS_PER_TOKEN
        while True:
            ids = tokenizer.encode(text[:length], add_special_tokens=False, field=self._field)
            if length >= len(text) or len(ids) >= enough:
                return ids, length >= len(text)
            length *= 4

    def join(
        self, index: int, *parts: tuple[list[int], bool], unpooled_count: int = 0
    ) -> EncodedText:
        lengths = [len(ids) for ids, _ in parts]
        if (total := sum(lengths) + self._special_count) > self._limit:
            self._require_truncation(index, total, is_exact=all(whole for _, whole in parts))
            lengths = _cut_longest_first(lengths, self._limit - self._special_count)
        token_ids, type_ids = array("i"), array("i")
        for number, type_id, special_ids in self._layout:
            ids = special_ids if number is None else parts[number][0][: lengths[number]]
            token_ids.extend(ids)
            if self._pooler.has_token_types:
                type_ids.extend([type_id] * len(ids))
        return self._checked(index, token_ids, type_ids, unpooled_count)

    def check_ids(self, index: int, given: Sequence[int]) -> EncodedText:
        if not is_id_list(given):
            raise refusal(self._field, "must have strings, or lists of token ids")
        if len(given) > self._limit:
            self._require_truncation(index, len(given), is_exact=True)
            closing = self._layout[-1][2]
            closing = closing if list(given[len(given) - len(closing) :]) == closing else []
            given = [*given[: self._limit - len(closing)], *closing]
        return self._checked(index, given, (), 0)

    def _checked(
        self, index: int, token_ids: Sequence[int], type_ids: Sequence[int], unpooled_count: int
    ) -> EncodedText:
        name = f"`{self._field}[{index}]`"
        if len(token_ids) <= unpooled_count:
            raise InvalidRequestError(f"{name} has no tokens.", self._field)
        self._model.require_known_ids(token_ids, self._field, name)
        if self._pooler.pools_last_token:
            unpooled_count = len(token_ids) - 1
        return EncodedText(array("i", token_ids), type_ids, unpooled_count)

    def _require_truncation(self, index: int, token_count: int, *, is_exact: bool) -> None:
        if self._truncates:
            return
        # The last few tokens of a text's start may not be those of the whole text.
        size = token_count if is_exact else f"at least {token_count - _SPARE_TOKENS // 2}"
        with_query = " with the query" * (self._field == "documents")
        raise InvalidRequestError(
            f"This model's maximum context length is {self._limit} tokens, but "
            f"`{self._field}[{index}]` has {size}{with_query}. Shorten it, or set `truncate`.",
            self._field,
        )


def _cut_longest_first(lengths: list[int], room: int) -> list[int]:
    """Lengths that add up to `room`. As in transformers, an odd token goes to the longer text."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
