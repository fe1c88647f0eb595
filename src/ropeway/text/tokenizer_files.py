"""Reads a checkpoint's tokenizer files.

`tokenizer.json` is run as saved. The other files hold only a vocabulary, so there the class that
the checkpoint names decides how text is split, as it does in transformers.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, models

from ropeway.core.errors import ModelLoadError
from ropeway.text import tokenizer_pipelines as pipelines

_Config = dict[str, Any]

# For these model types transformers takes no notice of the class that a checkpoint names.
_FORCED_CLASSES = {"qwen2": "Qwen2", "qwen3_5": "Qwen3_5", "mistral": "", "phi3": ""}
_IMPLIED_CLASSES = {
    "gpt2": "GPT2",
    "qwen3": "Qwen2",
    "qwen3_moe": "Qwen2",
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5"),
    "gemma3": "Gemma",
    "gemma3_text": "Gemma",
}
_SPLITTINGS = {"GPT2": pipelines.GPT2, "Qwen2": pipelines.QWEN2, "Qwen3_5": pipelines.QWEN3_5}
_QWEN_DEFAULTS = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
_DEFAULTS_OF_CLASS: dict[str, _Config] = {
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "Qwen2": _QWEN_DEFAULTS,
    "Qwen3_5": _QWEN_DEFAULTS,
}
_ADDED_TOKEN_FIELDS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerParts(NamedTuple):
    backend: Tokenizer
    special_tokens: dict[str, str]
    chat_template: str | None
    tool_template: str | None


def read_tokenizer_files(folder: Path) -> TokenizerParts:
    try:
        return _read_parts(folder)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelLoadError(
            f"{folder / 'tokenizer_config.json'}, or a file that goes with it, lists a token or a "
            f"template in a form that cannot be read: {error!r}"
        ) from error


def _read_parts(folder: Path) -> TokenizerParts:
    config = _read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # Saved before that key took over from this file.
        config |= _read_json(folder / "special_tokens_map.json")
    class_name = _class_name(folder, config)
    saved = _read_tokenizer_json(folder / "tokenizer.json")
    defaults = _DEFAULTS_OF_CLASS.get(class_name, {})
    if saved:
        tokenizer = saved
        added = {token.content for token in saved.get_added_tokens_decoder().values()}
        defaults = {name: text for name, text in defaults.items() if text in added}
    elif (folder / "tokenizer.model").is_file():
        tokenizer = _from_sentencepiece(folder / "tokenizer.model", class_name, config)
        defaults = defaults or _DEFAULTS_OF_CLASS["Llama"]
    else:
        tokenizer = pipelines.byte_level_pipeline(
            _read_vocab_and_merges(folder),
            _SPLITTINGS.get(class_name, pipelines.GPT2),
            add_prefix_space=bool(config.get("add_prefix_space")),
        )
    config = defaults | config
    special_tokens = {
        name: _added_token(value).content
        for name, value in config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    _add_tokens(tokenizer, folder, config, special_tokens, is_saved=saved is not None)
    if not saved:  # `tokenizer.json` has a post-processor of its own.
        pipelines.add_bos_and_eos(tokenizer, config, special_tokens)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    templates = _read_chat_templates(folder, config)
    return TokenizerParts(tokenizer, special_tokens, *map(templates.get, ("default", "tool_use")))


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ModelLoadError(f"Cannot read {path}: {error}") from error


def _read_json(path: Path) -> _Config:
    """Every JSON file but `tokenizer.json` is optional, so a missing one reads as empty."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(_read_text(path))
    except ValueError as error:
        raise ModelLoadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path} must hold a JSON object.")
    return content


def _class_name(folder: Path, config: _Config) -> str:
    """Without its ending, as in `Llama` for `LlamaTokenizerFast`."""
    model_config = _read_json(folder / "config.json")
    model_type = model_config.get("model_type", "")
    named: str = config.get("tokenizer_class") or model_config.get("tokenizer_class") or ""
    chosen = named.partition("Tokenizer")[0] if named else _IMPLIED_CLASSES.get(model_type, "")
    return _FORCED_CLASSES.get(model_type, chosen)


def _read_tokenizer_json(path: Path) -> Tokenizer | None:
    if not path.is_file():
        return None
    text = _read_text(path)
    try:
        saved: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelLoadError(f"{path} is not a valid tokenizer: {error}") from error
    return saved


def _from_sentencepiece(path: Path, class_name: str, config: _Config) -> Tokenizer:
    from ropeway.text.sentencepiece_file import read_pieces  # Few checkpoints need protobuf.

    texts, types, scores, add_prefix_space = read_pieces(path)
    model = pipelines.model_of_pieces(texts, types, scores)
    if class_name == "Llama":
        adds_space, legacy = config.get("add_prefix_space") is not False, bool(config.get("legacy"))
        tokenizer = pipelines.llama_pipeline(model, add_prefix_space=adds_space, legacy=legacy)
    elif config.get("legacy", True):
        tokenizer = pipelines.sentencepiece_pipeline(model, add_prefix_space=add_prefix_space)
    else:
        tokenizer = pipelines.llama_pipeline(model, add_prefix_space=add_prefix_space)
    tokenizer.add_tokens(pipelines.whole_tokens(texts, types))
    return tokenizer


def _read_vocab_and_merges(folder: Path) -> models.Model:
    vocab, merges = folder / "vocab.json", folder / "merges.txt"
    if not (vocab.is_file() and merges.is_file()):
        raise ModelLoadError(
            f"{folder} has no tokenizer: it needs tokenizer.json, tokenizer.model, or vocab.json "
            "and merges.txt."
        )
    lines = [line for line in _read_text(merges).split("\n") if line.strip()]
    if not lines:
        raise ModelLoadError(f"{merges} is empty.")
    token_ids = _read_json(vocab)
    try:
        pairs = [line.split() for line in lines if not line.startswith("#version")]
        return models.BPE(token_ids, [(left, right) for left, right in pairs])
    except Exception as error:  # The library raises nothing narrower.
        raise ModelLoadError(f"Cannot read {vocab} with {merges.name}: {error}") from error


def _added_token(saved: str | _Config) -> AddedToken:
    fields: _Config = {"content": saved} if isinstance(saved, str) else saved
    given = {name: fields[name] for name in _ADDED_TOKEN_FIELDS if name in fields}
    return AddedToken(fields["content"], special=given.pop("special", True), **given)


def _add_tokens(
    tokenizer: Tokenizer,
    folder: Path,
    config: _Config,
    special_tokens: dict[str, str],
    *,
    is_saved: bool,
) -> None:
    """Adds the tokens that the config files list. New ones take the next free ids, in order.

    One that `tokenizer.json` has is found in text as that file says, but may be marked special.
    """
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    specials = [_added_token(config[name]) for name in special_tokens]
    specials += map(_added_token, extra.values() if isinstance(extra, dict) else extra)
    if "added_tokens_decoder" in config:
        listed = {int(id_): _added_token(t) for id_, t in config["added_tokens_decoder"].items()}
    else:
        special_texts = {token.content for token in specials}
        listed = {
            id_: AddedToken(text, special=text in special_texts)
            for text, id_ in _read_json(folder / "added_tokens.json").items()
        } | tokenizer.get_added_tokens_decoder()
    saved = tokenizer.get_added_tokens_decoder().values() if is_saved else ()
    as_saved = {token.content: token for token in saved}
    for id_, token in listed.items():
        listed[id_] = as_saved.get(token.content, token)
        listed[id_].special |= token.special
    tokenizer.add_tokens([token for _, token in sorted(listed.items())])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in specials if token.content not in known])


def _read_chat_templates(folder: Path, config: _Config) -> dict[str, str]:
    """By name. Files of their own take the place of all those in the config."""
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if templates := {name: _read_text(path) for name, path in paths.items() if path.is_file()}:
        return templates
    saved = config.get("chat_template") or _read_json(folder / "chat_template.json").get(
        "chat_template"
    )
    if isinstance(saved, list):
        return {entry["name"]: entry["template"] for entry in saved}
    return {"default": saved} if isinstance(saved, str) else dict(saved or {})
