"""Reads a checkpoint's tokenizer files so that they give the ids that transformers 5 gives.

transformers does not run `tokenizer.json` as saved when the config names its GPT-2 or Llama class:
those keep the file's vocabulary and post-processor, and bring their own pipeline.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from ropeway.core.errors import ModelLoadError

_Config = dict[str, Any]

_CLASS_OF_MODEL_TYPE = {"gpt2": "GPT2Tokenizer"}
_DEFAULTS_OF_CLASS: dict[str, _Config] = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer_files(folder: Path) -> tuple[Tokenizer, dict[str, str], str | None]:
    """Returns the tokenizer, its named special tokens and its chat template."""
    config = _read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # Saved before that key took over from this file.
        config |= _read_json(folder / "special_tokens_map.json")
    class_name = _class_name(folder, config)
    config = _DEFAULTS_OF_CLASS.get(class_name, {}) | config
    special_tokens = {
        name: _added_token(value).content
        for name, value in config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    if (folder / "tokenizer.json").is_file():
        tokenizer = _from_tokenizer_json(folder / "tokenizer.json", class_name, config)
        _add_tokens(tokenizer, folder, config, special_tokens)
    else:
        tokenizer = _gpt2_pipeline(_read_vocab_and_merges(folder), config)
        _add_tokens(tokenizer, folder, config, special_tokens)
        add_bos_and_eos(tokenizer, config, special_tokens)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
    return tokenizer, special_tokens, _read_chat_template(folder, config)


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
    model_config = _read_json(folder / "config.json")
    name: str = (
        config.get("tokenizer_class")
        or model_config.get("tokenizer_class")
        or _CLASS_OF_MODEL_TYPE.get(model_config.get("model_type", ""), "")
    )
    return name.removesuffix("Fast")


def _from_tokenizer_json(path: Path, class_name: str, config: _Config) -> Tokenizer:
    text = _read_text(path)
    try:
        saved: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelLoadError(f"{path} is not a valid tokenizer: {error}") from error
    if class_name == "GPT2Tokenizer":
        tokenizer = _gpt2_pipeline(saved.model, config)
    elif class_name == "LlamaTokenizer" and "ByteLevel" not in repr(saved.decoder):
        tokenizer = llama_pipeline(saved.model, config)
    else:
        return saved
    tokenizer.post_processor = saved.post_processor
    tokenizer.add_tokens([token for _, token in sorted(saved.get_added_tokens_decoder().items())])
    return tokenizer


def _read_vocab_and_merges(folder: Path) -> models.Model:
    vocab, merges = folder / "vocab.json", folder / "merges.txt"
    if not (vocab.is_file() and merges.is_file()):
        raise ModelLoadError(
            f"{folder} has no tokenizer: it needs tokenizer.json, or vocab.json and merges.txt."
        )
    try:
        return models.BPE.from_file(str(vocab), str(merges))
    except Exception as error:
        raise ModelLoadError(f"Cannot read {vocab} with {merges.name}: {error}") from error


def _gpt2_pipeline(model: models.Model, config: _Config) -> Tokenizer:
    tokenizer = Tokenizer(model)
    add_prefix_space = bool(config.get("add_prefix_space"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def llama_pipeline(model: models.Model, config: _Config) -> Tokenizer:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if config.get("add_prefix_space") is False:
        prepend_scheme = "never"
    else:
        prepend_scheme = "always" if config.get("legacy") else "first"
        steps.append(decoders.Strip(content=" ", left=1))
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _added_token(saved: str | _Config) -> AddedToken:
    fields: _Config = {"content": saved} if isinstance(saved, str) else saved
    given = {name: fields[name] for name in _ADDED_TOKEN_FIELDS if name in fields}
    return AddedToken(special=given.pop("special", True), **given)


def _add_tokens(
    tokenizer: Tokenizer, folder: Path, config: _Config, special_tokens: dict[str, str]
) -> None:
    """Adds the tokens that the config files list. New ones take the next free ids, in order."""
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
    tokenizer.add_tokens([token for _, token in sorted(listed.items())])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in specials if token.content not in known])


def add_bos_and_eos(tokenizer: Tokenizer, config: _Config, special_tokens: dict[str, str]) -> None:
    """`add_bos_token` and `add_eos_token` count only where there is no `tokenizer.json`."""
    bos, eos = (
        [special_tokens[name]] if config.get(f"add_{name}") and name in special_tokens else []
        for name in ("bos_token", "eos_token")
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*bos, "$A", *eos],
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in bos + eos],
    )


def _read_chat_template(folder: Path, config: _Config) -> str | None:
    for name in ("additional_chat_templates/default.jinja", "chat_template.jinja"):
        if (folder / name).is_file():
            return _read_text(folder / name)
    saved = config.get("chat_template") or _read_json(folder / "chat_template.json").get(
        "chat_template"
    )
    if isinstance(saved, list):
        saved = {entry["name"]: entry["template"] for entry in saved}
    template: str | None = saved.get("default") if isinstance(saved, dict) else saved
    return template
