"""Tells apart the ways to name a model."""

import os
from pathlib import Path

from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.checkpoint.gguf.checkpoint import GgufCheckpoint
from ropeway.models.loading.gguf_hub import REPO_AND_QUANT, find_gguf_file
from ropeway.models.loading.hub import find_model_folder


def open_checkpoint(model: str | os.PathLike[str], quantize: str | None) -> Checkpoint:
    """`model` is a folder or a GGUF file, or else a Hub id, with `:quant` for a GGUF file."""
    checkpoint = _open(model)
    if quantize and checkpoint.block_types:
        raise ModelLoadError(
            f"{checkpoint.path} is already quantized ({', '.join(checkpoint.block_types)}), and "
            "runs on integers as it is. Leave out --quantize."
        )
    return checkpoint


def _open(model: str | os.PathLike[str]) -> Checkpoint:
    path = Path(model).expanduser()
    if path.is_file():
        return GgufCheckpoint(path)
    if not path.exists():
        if isinstance(model, str) and (match := REPO_AND_QUANT.fullmatch(model)):
            return GgufCheckpoint(find_gguf_file(*match.groups()))
        if path.suffix == ".gguf":
            raise ModelLoadError(f"There is no GGUF file at {os.fspath(model)!r}.")
    elif not (path / "config.json").exists() and (file := min(path.glob("*.gguf"), default=None)):
        raise ModelLoadError(f"{path} has no config.json. Give a GGUF file's path, such as {file}.")
    try:
        return Checkpoint(find_model_folder(model))
    except ModelLoadError as error:
        if path.exists() or "gguf" not in path.name.lower():
            raise
        raise ModelLoadError(
            f"{error} To run a GGUF file from the Hub, name its quant, as in {model}:Q4_K_M."
        ) from None
