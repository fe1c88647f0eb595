"""Rebuilds a model's tokenizer from the vocabulary that a GGUF file embeds.

The file holds tokens, merges or scores, and only a name for the way that text is split.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from ropeway.core.errors import ModelLoadError
from ropeway.text import tokenizer_pipelines as pipelines
from ropeway.text.tokenizer_files import TokenizerParts
from ropeway.text.tokenizer_pipelines import PieceType, Splitting

_Fields = Mapping[str, Any]

_PREFIX = "tokenizer.ggml."
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file keeps one of the original's end tokens, so the others are known by their text.
_END_TEXTS = (
    *("<|im_end|>", "<|ifm|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|end|>", "</s>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<\uff5cend▁of▁sentence\uff5c>"),
)
# These end it too, and are looked for only where the file does not name them.
_INFILL_END_TEXTS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
# What llama.cpp takes where a file names none.
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "granite-docling"), pipelines.GPT2),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitting(isolates_digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2", "pixtral"), pipelines.LLAMA3),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitting(pipelines.LLAMA3.pattern)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), pipelines.QWEN2),
    "qwen35": pipelines.QWEN3_5,
    "tekken": pipelines.TEKKEN,
    "gpt-4o": pipelines.GPT4O,
}
# Phi-3's other special tokens take the spaces after them. Only the model's name says so.
_PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def read_gguf_tokenizer(path: Path, metadata: _Fields) -> TokenizerParts:
    fields = _tokenizer_fields(metadata)
    _check_supported(path, fields, "model", ["gpt2", "llama", "gemma4"])
    if fields["model"] == "gpt2":
        _check_supported(path, fields, "pre", list(_SPLITTINGS))
    try:
        tokenizer, special_tokens = _build(fields, str(metadata.get("general.name")))
    except KeyError as error:
        raise ModelLoadError(f"{path} lacks {_PREFIX}{error.args[0]}.") from None
    except Exception as error:  # The library raises nothing narrower.
        raise ModelLoadError(f"The tokenizer in {path} is damaged: {error}") from error
    templates = (metadata.get(f"tokenizer.chat_template{name}") for name in ("", ".tool_use"))
    return TokenizerParts(tokenizer, special_tokens, *templates)


def end_token_ids(metadata: _Fields) -> list[int]:
    """Those that end generation in llama.cpp, whatever type the file gives them."""
    fields = _tokenizer_fields(metadata)
    named = [fields.get(f"{name}_token_id") for name in ("eos", "eot", "eom", *_INFILL_END_TEXTS)]
    return [id_ for id_ in named if id_ is not None] + _ends_by_text(fields)


def _ends_by_text(fields: _Fields) -> list[int]:
    texts = set(_END_TEXTS)
    for name, spellings in _INFILL_END_TEXTS.items():
        if f"{name}_token_id" not in fields:
            texts.update(spellings)
    found = {text: id_ for id_, text in enumerate(fields["tokens"]) if text in texts}
    if found.keys() & {"<|call|>", "<|calls|>"} and found.keys() & {"<|return|>", "<|flush|>"}:
        found.pop("<|end|>", None)  # In Harmony it ends a message, and the turn goes on.
    if "<|tool_response>" in found:
        found.pop("</s>", None)  # In Gemma's vocabulary it is HTML.
    return list(found.values())


def _tokenizer_fields(metadata: _Fields) -> _Fields:
    fields = {k.removeprefix(_PREFIX): metadata[k] for k in metadata if k.startswith(_PREFIX)}
    return _SENTENCEPIECE_IDS | fields if fields.get("model") == "llama" else fields


def _check_supported(path: Path, fields: _Fields, name: str, options: list[str]) -> None:
    if fields.get(name) not in options:
        found = f'"{fields[name]}"' if name in fields else "missing"
        raise ModelLoadError(
            f'{path}: "{_PREFIX}{name}" is {found}, but must be one that Ropeway supports: '
            f"{', '.join(options)}."
        )


def _types(fields: _Fields) -> list[int]:
    """An end token is a control token, or a template's text would not become it."""
    tokens = fields["tokens"]
    types = list(fields.get("token_type") or [PieceType.NORMAL] * len(tokens))
    for id_ in _ends_by_text(fields):
        # Qwen has "</s>" among its ordinary words, and its own tokenizer never matches it whole.
        is_word = tokens[id_] == "</s>" and id_ != fields.get("eos_token_id")
        if tokens[id_] in _END_TEXTS and not is_word:
            types[id_] = PieceType.CONTROL
    return types


def _build(fields: _Fields, model_name: str) -> tuple[Tokenizer, dict[str, str]]:
    tokens, types = fields["tokens"], _types(fields)
    special_tokens = {
        f"{name}_token": tokens[id_]
        for name, key in _NAMED_TOKENS.items()
        if (id_ := fields.get(f"{key}_token_id")) is not None and 0 <= id_ < len(tokens)
    }
    if fields["model"] == "gpt2":
        splitting = _SPLITTINGS[fields["pre"]]
        model = _merging_model(fields, types, ignore_merges=splitting.prefers_whole_words)
        tokenizer, adds_bos = pipelines.byte_level_pipeline(model, splitting), splitting.adds_bos
    elif fields["model"] == "gemma4":
        model = _merging_model(fields, types, byte_fallback=True)
        tokenizer, adds_bos = pipelines.llama_pipeline(model, add_prefix_space=False), True
        fields = {**fields, "add_bos_token": True}  # Early files say otherwise, wrongly.
    else:
        tokenizer = pipelines.sentencepiece_pipeline(
            pipelines.model_of_pieces(tokens, types, fields.get("scores", [])),
            add_prefix_space=fields.get("add_space_prefix", True),
        )
        adds_bos = True
    whole_tokens = pipelines.whole_tokens(tokens, types)
    if fields["model"] == "llama" and _PHI3_NAME.search(model_name):
        whole_tokens = [
            AddedToken(
                token.content,
                rstrip=token.content not in _PHI3_UNSTRIPPED,
                normalized=False,
                special=token.special,
            )
            for token in whole_tokens
        ]
    tokenizer.add_tokens(whole_tokens)
    pipelines.add_bos_and_eos(tokenizer, {"add_bos_token": adds_bos, **fields}, special_tokens)
    return tokenizer, special_tokens


def _merging_model(fields: _Fields, types: list[int], **options: Any) -> models.Model:
    vocabulary = {
        text: i for i, text in enumerate(fields["tokens"]) if types[i] != PieceType.UNUSED
    }
    return models.BPE(
        vocabulary, [tuple(merge.split(" ")) for merge in fields["merges"]], **options
    )
