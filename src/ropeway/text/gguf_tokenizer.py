"""Rebuilds a model's tokenizer from the vocabulary that a GGUF file embeds.

The file holds tokens, merges or scores, and only a name for the way that text is split.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ropeway.core.errors import ModelLoadError
from ropeway.text.tokenizer_files import add_bos_and_eos, llama_pipeline

_Fields = Mapping[str, Any]

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file keeps one of the original's end tokens, so the others are known by their text.
_END_TEXTS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}


@dataclass(frozen=True)
class _Splitting:
    pattern: str | None = None
    """With none, GPT-2's."""
    isolates_digits: bool = False
    composes_unicode: bool = False
    prefers_whole_words: bool = False
    adds_bos: bool = False


def _pattern(words: str, digits: str, after_symbols: str = "") -> str:
    symbols = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_symbols}]*"
    return "|".join([words, digits, symbols, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA3 = _Splitting(_pattern(_WORDS, r"\p{N}{1,3}"), prefers_whole_words=True, adds_bos=True)
_QWEN2 = _Splitting(_pattern(_WORDS, r"\p{N}"), composes_unicode=True)
_SPLITTINGS = {
    "gpt-2": _Splitting(),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting(isolates_digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    "smaug-bpe": _Splitting(_LLAMA3.pattern),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "tekken": _Splitting(
        _pattern(_CASED_WORDS, r"\p{N}", "/"), prefers_whole_words=True, adds_bos=True
    ),
}


def read_gguf_tokenizer(
    path: Path, metadata: _Fields
) -> tuple[Tokenizer, dict[str, str], str | None]:
    """Returns the tokenizer, its named special tokens and its chat template."""
    fields = _tokenizer_fields(metadata)
    _check_supported(path, fields, "model", ["gpt2", "llama"])
    if fields["model"] == "gpt2":
        _check_supported(path, fields, "pre", list(_SPLITTINGS))
    try:
        tokenizer, special_tokens = _build(fields)
    except KeyError as error:
        raise ModelLoadError(f"{path} lacks {_PREFIX}{error.args[0]}.") from None
    except Exception as error:  # The library raises nothing narrower.
        raise ModelLoadError(f"The tokenizer in {path} is damaged: {error}") from error
    return tokenizer, special_tokens, metadata.get("tokenizer.chat_template")


def end_token_ids(metadata: _Fields) -> list[int]:
    fields = _tokenizer_fields(metadata)
    named = [fields.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    by_text = [
        id_ for id_, text, kind in _entries(fields) if kind == _CONTROL and text in _END_TEXTS
    ]
    return [id_ for id_ in named if id_ is not None] + by_text


def _tokenizer_fields(metadata: _Fields) -> _Fields:
    return {key.removeprefix(_PREFIX): metadata[key] for key in metadata if key.startswith(_PREFIX)}


def _check_supported(path: Path, fields: _Fields, name: str, options: list[str]) -> None:
    if fields.get(name) not in options:
        found = f'"{fields[name]}"' if name in fields else "missing"
        raise ModelLoadError(
            f'{path}: "{_PREFIX}{name}" is {found}, but must be one that Ropeway supports: '
            f"{', '.join(options)}."
        )


def _entries(fields: _Fields) -> "zip[tuple[int, str, int]]":
    tokens = fields["tokens"]
    kinds = fields.get("token_type") or [_NORMAL] * len(tokens)
    return zip(range(len(tokens)), tokens, kinds, strict=True)


def _build(fields: _Fields) -> tuple[Tokenizer, dict[str, str]]:
    tokens = fields["tokens"]
    special_tokens = {
        f"{name}_token": tokens[id_]
        for name, key in _NAMED_TOKENS.items()
        if (id_ := fields.get(f"{key}_token_id")) is not None and 0 <= id_ < len(tokens)
    }
    vocabulary = {text: id_ for id_, text, kind in _entries(fields) if kind != _UNUSED}
    if fields["model"] == "gpt2":
        splitting = _SPLITTINGS[fields["pre"]]
        tokenizer = _byte_level(vocabulary, fields["merges"], splitting)
        adds_bos = splitting.adds_bos
    else:
        tokenizer = _sentencepiece(vocabulary, fields, special_tokens.get("unk_token"))
        adds_bos = True
    tokenizer.add_tokens(
        [
            AddedToken(text, special=kind != _USER_DEFINED, normalized=False)
            for _, text, kind in _entries(fields)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    add_bos_and_eos(tokenizer, {"add_bos_token": adds_bos, **fields}, special_tokens)
    return tokenizer, special_tokens


def _byte_level(vocabulary: dict[str, int], merges: list[str], splitting: _Splitting) -> Tokenizer:
    pairs = [tuple(merge.split(" ")) for merge in merges]
    tokenizer = Tokenizer(
        models.BPE(vocabulary, pairs, ignore_merges=splitting.prefers_whole_words)
    )
    steps: list[pre_tokenizers.PreTokenizer] = []
    if splitting.isolates_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if splitting.composes_unicode:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: dict[str, int], fields: _Fields, unknown: str | None) -> Tokenizer:
    """Any two pieces that make a third may merge, the best score first."""
    pieces = {text: id_ for id_, text, kind in _entries(fields) if kind == _NORMAL}
    scores = fields.get("scores", [])
    if len({scores[id_] for id_ in pieces.values() if scores}) <= 1:
        scores = range(0, -len(fields["tokens"]), -1)  # The order is all that was kept of them.
    ranked = sorted(
        (-scores[id_], -cut, cut - len(text), id_, text[:cut], text[cut:])
        for text, id_ in pieces.items()
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    )
    merges = [entry[-2:] for entry in ranked]
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    return llama_pipeline(model, {"add_prefix_space": fields.get("add_space_prefix")})
