"""The files in which sentence-transformers says how a model's hidden states become a vector."""

import json
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.config import Config

MODULES_FILE = "modules.json"
SETTINGS_FILE = "config_sentence_transformers.json"
FILE_PATTERNS = (
    *(MODULES_FILE, SETTINGS_FILE, "sentence_*_config.json"),
    *("[0-9]_*/config.json", "[0-9]_*/model.safetensors"),
)

_KINDS = ("Transformer", "Pooling", "Dense", "Normalize")
_POOLINGS = {mode: mode for mode in ("mean", "cls", "max", "lasttoken")}
_POOLING_OF_FLAG = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
_NEUTRAL_FIELDS: dict[str, object] = {
    **dict.fromkeys(("query_length", "document_length", "query_expansion", "truncate_dim")),
    **{name: {} for name in ("processing_kwargs", "tokenizer_args", "processor_kwargs")},
    "use_residual": False,
    "module_input_name": "sentence_embedding",
}


class Modules(NamedTuple):
    """What follows the transformer. With no modules.json, that is the mean of all tokens."""

    pooling: str = "mean"
    pools_prompt: bool = True
    dense_folders: tuple[Path, ...] = ()
    normalizes: bool = False


def is_classifier(config: Config) -> bool:
    return "ForSequenceClassification" in str(config.fields.get("architectures"))


def module_folders(folder: Path) -> list[tuple[str, Path]]:
    """The kind and the folder of each module, in order. One of another kind is refused."""
    path = folder / MODULES_FILE
    try:
        listed = json.loads(path.read_bytes()) if path.exists() else []
        entries = [(str(entry["type"]), PurePosixPath(entry["path"])) for entry in listed]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelLoadError(f"{path} must list modules, by type and path: {error!r}.") from None
    for name, place in entries:
        if not name.startswith("sentence_transformers.") or name.rpartition(".")[2] not in _KINDS:
            raise ModelLoadError(
                f"{path} lists the module {name}, but Ropeway supports only {', '.join(_KINDS)}."
            )
        if place.is_absolute() or ".." in place.parts:
            raise ModelLoadError(f"{path} lists the path {place}, which is outside its folder.")
    return [(name.rpartition(".")[2], folder / place) for name, place in entries]


def read_modules(folder: Path) -> Modules:
    listed = module_folders(folder)
    if not listed:
        return Modules()
    kinds = [kind for kind, _ in listed]
    dense = tuple(path for kind, path in listed if kind == "Dense")
    order = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    if kinds not in (order, [*order, "Normalize"]) or listed[0][1] != folder:
        raise ModelLoadError(
            f"{folder / MODULES_FILE} lists {', '.join(kinds)}, but must list a Transformer in its "
            "own folder, a Pooling, any Dense layers and at most a Normalize, in that order."
        )
    for _, path in listed[2:]:
        read_settings(path / "config.json")
    config = Config.read(listed[1][1] / "config.json")
    pools_prompt = config.flag("include_prompt", True)
    return Modules(_read_pooling(config), pools_prompt, dense, "Normalize" in kinds)


def read_settings(path: Path) -> Config:
    """A file that may be missing. Fields that Ropeway cannot apply are refused."""
    config = Config.read(path) if path.exists() else Config(path, {})
    config.refuse_unless_neutral(_NEUTRAL_FIELDS)
    if "message" in config.section("modality_config"):
        raise config.refusal("modality_config", "Ropeway embeds plain text, with no chat template")
    return config


def read_length_limit(folder: Path, max_positions: int) -> int:
    """The most tokens that the model was trained to take, which is often less than it could."""
    tokenizer = read_settings(folder / "tokenizer_config.json")
    tokenizer.refuse_unless_neutral({"truncation_side": "right"})
    usual = int(tokenizer.positive("model_max_length", max_positions))
    return min(max_positions, read_transformer_settings(folder).size("max_seq_length", usual))


def read_transformer_settings(folder: Path) -> Config:
    """Early releases named this file after the family."""
    usual = folder / "sentence_bert_config.json"
    return read_settings(min(folder.glob("sentence_*_config.json"), default=usual))


def _read_pooling(config: Config) -> str:
    """Newer files name it, and older ones have a flag for each."""
    flags = [name for name in config.fields if name.startswith("pooling_mode_")]
    flagged = [name.removeprefix("pooling_mode_") for name in flags if config.flag(name, False)]
    modes = config.fields.get("pooling_mode") or [_POOLING_OF_FLAG.get(f, f) for f in flagged]
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes or "mean"
    return Config(config.path, {"pooling_mode": mode}).choice("pooling_mode", _POOLINGS)
