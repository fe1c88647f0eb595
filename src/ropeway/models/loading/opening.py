"""Tells apart the ways to name a model."""

import os
from pathlib import Path

from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import Checkpoint, weight_files
from ropeway.models.checkpoint.refusals import refuse_quantizing_again
from ropeway.models.loading.gguf_hub import REPO_AND_QUANT, cached_file, find_gguf_file
from ropeway.models.loading.hub import cached_snapshot, find_model_folder
from ropeway.models.loading.options import LoadOptions
from ropeway.models.loading.preview import Preview
from ropeway.models.loading.quantized_copy import (
    CopyCheckpoint,
    QuantizedCopy,
    copies_of,
    split_copy_name,
)


def open_checkpoint(
    model: str | os.PathLike[str],
    quantize: str | None,
    *,
    may_be_copy: bool = True,
    options: LoadOptions | None = None,
) -> Checkpoint:
    """`model` is a folder or a GGUF file, or else a Hub id, with `:quant` for a GGUF file.

    Where the originals are gone, a quantized copy of them stands in. No weights are downloaded for
    a model that could not be loaded: with `options`, if they are given.
    """
    model, quantize = split_copy_name(model, quantize)
    if may_be_copy and quantize and not local_path(model) and (copy := _copy(model, quantize)):
        return CopyCheckpoint(copy)
    checkpoint = _open(model, Preview(quantize, options))
    refuse_quantizing_again(checkpoint.path, checkpoint.block_types, quantize)
    return checkpoint


def local_path(model: str | os.PathLike[str]) -> Path | None:
    """The originals' folder or GGUF file, if their weights are on this machine."""
    path = Path(model).expanduser()
    if path.exists():
        return path if path.is_file() or all(map(Path.exists, weight_files(path))) else None
    if match := REPO_AND_QUANT.fullmatch(os.fspath(model)):
        return cached_file(*match.groups())
    return cached_snapshot(os.fspath(model))


def require_local(model: str | os.PathLike[str], quantize: str | None) -> None:
    """Raises `ModelLoadError` if opening the model might start a download."""
    model, quantize = split_copy_name(model, quantize)
    is_here = Path(model).expanduser().exists() or local_path(model)
    if not (is_here or (quantize and _copy(model, quantize))):
        command = f"ropeway pull {model}{f' --quantize {quantize}' if quantize else ''}"
        raise ModelLoadError(f"{model} is not on this machine. Get it with: {command}")


def _copy(model: str | os.PathLike[str], quantize: str) -> QuantizedCopy | None:
    return next((copy for copy in copies_of(model, quantize) if copy.runs_alone), None)


def _open_gguf(path: Path) -> Checkpoint:
    from ropeway.models.checkpoint.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(path)


def _open(model: str | os.PathLike[str], preview: Preview) -> Checkpoint:
    path = Path(model).expanduser()
    if path.is_file():
        return _open_gguf(path)
    if not path.exists():
        if isinstance(model, str) and (match := REPO_AND_QUANT.fullmatch(model)):
            return _open_gguf(find_gguf_file(match[1], match[2], preview.check_gguf))
        if path.suffix == ".gguf":
            raise ModelLoadError(f"There is no GGUF file at {os.fspath(model)!r}.")
    elif not (path / "config.json").exists() and (file := min(path.glob("*.gguf"), default=None)):
        raise ModelLoadError(f"{path} has no config.json. Give a GGUF file's path, such as {file}.")
    try:
        return Checkpoint(find_model_folder(model, preview.check_snapshot))
    except ModelLoadError as error:
        if path.exists() or "gguf" not in path.name.lower():
            raise
        raise ModelLoadError(
            f"{error} To run a GGUF file from the Hub, name its quant, as in {model}:Q4_K_M."
        ) from None
