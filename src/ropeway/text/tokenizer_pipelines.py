"""The steps around a vocabulary, for files that have no `tokenizer.json` to describe them.

The library that knows them by name is transformers, which Ropeway runs without.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)


@dataclass(frozen=True)
class Splitting:
    """How a byte-level tokenizer cuts text into words."""

    pattern: str | None = None
    """With none, GPT-2's."""
    isolates_digits: bool = False
    composes_unicode: bool = False
    prefers_whole_words: bool = False
    adds_bos: bool = False


def _pattern(words: str, digits: str, letters: str = r"\p{L}", after_symbols: str = "") -> str:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n{after_symbols}]*"
    return "|".join([words, digits, symbols, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


_LEAD = r"[^\r\n\p{L}\p{N}]?"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_MARKED_WORDS = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_CASED_WORDS_AND_ENDINGS = f"(?:{_CASED_WORDS}){_ENDINGS}?"

GPT2 = Splitting()
GPT4O = Splitting(_pattern(_CASED_WORDS_AND_ENDINGS, r"\p{N}{1,3}", after_symbols="/"))
LLAMA3 = Splitting(_pattern(_WORDS, r"\p{N}{1,3}"), prefers_whole_words=True, adds_bos=True)
QWEN2 = Splitting(_pattern(_WORDS, r"\p{N}"), composes_unicode=True)
QWEN3_5 = Splitting(_pattern(_MARKED_WORDS, r"\p{N}", r"\p{L}\p{M}"), composes_unicode=True)
TEKKEN = Splitting(
    _pattern(_CASED_WORDS, r"\p{N}", after_symbols="/"), prefers_whole_words=True, adds_bos=True
)


class PieceType(IntEnum):
    """As both SentencePiece and GGUF number them."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


def byte_level_pipeline(
    model: models.Model, splitting: Splitting, *, add_prefix_space: bool = False
) -> Tokenizer:
    steps: list[pre_tokenizers.PreTokenizer] = []
    if splitting.isolates_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space, use_regex=not splitting.pattern))
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if splitting.composes_unicode:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def llama_pipeline(
    model: models.Model, *, add_prefix_space: bool = True, legacy: bool = False
) -> Tokenizer:
    """A `legacy` one also puts a space after each special token."""
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if add_prefix_space:
        prepend_scheme = "always" if legacy else "first"
        steps.append(decoders.Strip(content=" ", left=1))
    else:
        prepend_scheme = "never"
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def sentencepiece_pipeline(model: models.Model, *, add_prefix_space: bool) -> Tokenizer:
    """As SentencePiece and llama.cpp do, it adds the space even to text that starts with one."""
    tokenizer = llama_pipeline(model, add_prefix_space=add_prefix_space, legacy=True)
    if add_prefix_space:
        tokenizer.normalizer = normalizers.Prepend("▁")
    return tokenizer


def model_of_pieces(
    texts: Sequence[str], types: Sequence[int], scores: Sequence[float]
) -> models.Model:
    """SentencePiece's BPE: any two pieces that make a third may merge, the best score first."""
    entries = list(enumerate(zip(texts, types, strict=True)))
    pieces = {text: id_ for id_, (text, kind) in entries if kind == PieceType.NORMAL}
    if len({scores[id_] for id_ in pieces.values() if scores}) <= 1:
        scores = range(0, -len(texts), -1)  # The order is all that was kept of them.
    ranked = sorted(
        (-scores[id_], -cut, cut - len(text), id_, text[:cut], text[cut:])
        for text, id_ in pieces.items()
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    )
    vocabulary = {text: id_ for id_, (text, kind) in entries if kind != PieceType.UNUSED}
    unknown = next((text for _, (text, kind) in entries if kind == PieceType.UNKNOWN), None)
    merges = [entry[-2:] for entry in ranked]
    return models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)


def whole_tokens(texts: Sequence[str], types: Sequence[int]) -> list[AddedToken]:
    """Those that are found in text before it is split."""
    return [
        AddedToken(text, special=kind != PieceType.USER_DEFINED, normalized=False)
        for text, kind in zip(texts, types, strict=True)
        if kind in (PieceType.UNKNOWN, PieceType.CONTROL, PieceType.USER_DEFINED)
    ]


def add_bos_and_eos(
    tokenizer: Tokenizer, config: Mapping[str, Any], special_tokens: Mapping[str, str]
) -> None:
    """As `add_bos_token` and `add_eos_token` say."""
    bos, eos = (
        [special_tokens[name]] if config.get(f"add_{name}") and name in special_tokens else []
        for name in ("bos_token", "eos_token")
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*bos, "$A", *eos],
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in bos + eos],
    )
