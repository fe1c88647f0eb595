"""Finds the GGUF file that `repo:quant` names. The Hub is asked only if this machine lacks it."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.gguf.container import split_names
from ropeway.models.loading.hub import cached_repository, explaining_hub_errors

_log = logging.getLogger(__name__)

REPO_AND_QUANT = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w./-]*)")


Check = Callable[[str, str | None, list[str]], None]
"""It sees the repository, the revision and the names of the files, before they are downloaded."""


def find_gguf_file(hub_id: str, quant: str, check: Check) -> Path:
    return cached_file(hub_id, quant) or _download(hub_id, quant, check)


def cached_quants(hub_id: str) -> dict[str, list[Path]]:
    """The GGUF files of every snapshot, under the shortest quant that names each model."""
    files_by_model = defaultdict(list)
    for folder in cached_repository(hub_id).glob("snapshots/*"):
        for path in folder.rglob("*.gguf"):
            for model in _models([str(path.relative_to(folder))]) if path.exists() else ():
                files_by_model[model].append(path)
    return {
        _quant_of(model, list(files_by_model)): paths for model, paths in files_by_model.items()
    }


def _quant_of(model: str, models: list[str]) -> str:
    stem = re.sub(r"(-00001-of-\d+)?\.gguf$", "", model)
    endings = [stem[found.end() :] for found in re.finditer(r"(?<!-UD)[-./]", stem)][::-1]
    return next((quant for quant in endings if _matches(models, quant) == [model]), model)


def _models(names: Iterable[str]) -> list[str]:
    """The first file of each model. A vision projector is no model."""
    return sorted(
        {split_names(name)[0] for name in names if name.endswith(".gguf") and "mmproj" not in name}
    )


def _matches(models: list[str], quant: str) -> list[str]:
    """`quant` is the end of a file's name, or the whole. `UD-Q6_K` yields to a plain `Q6_K`."""
    ending = re.compile(rf"(^|[-._/]){re.escape(quant)}((-00001-of-\d+)?\.gguf)?$", re.IGNORECASE)
    found = [name for name in models if ending.search(name)]
    return [name for name in found if f"-ud-{quant.lower()}" not in name.lower()] or found


def cached_file(hub_id: str, quant: str) -> Path | None:
    """Any snapshot will do, since fetching a second quant may have moved `main` on."""
    snapshots = (cached_repository(hub_id) / "snapshots").glob("*")
    for folder in sorted(snapshots, key=lambda path: -path.stat().st_mtime_ns):
        names = _models(str(path.relative_to(folder)) for path in folder.rglob("*.gguf"))
        found = _matches(names, quant)
        if len(found) == 1 and all((folder / part).is_file() for part in split_names(found[0])):
            return folder / found[0]
    return None


def _download(hub_id: str, quant: str, check: Check) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    with explaining_hub_errors(hub_id):
        info = model_info(hub_id)
        models = _models(file.rfilename for file in info.siblings or ())
        found = _matches(models, quant)
        if len(found) != 1:
            raise ModelLoadError(
                f"{hub_id} has {len(found) or 'no'} GGUF files for {quant!r}. After the colon, "
                f"give the name of one, or its end. It has: {', '.join(found or models) or 'none'}."
            )
        check(hub_id, info.sha, split_names(found[0]))
        _log.info("Fetching %s from %s on the Hugging Face Hub", found[0], hub_id)
        parts = [hf_hub_download(hub_id, part, revision=info.sha) for part in split_names(found[0])]
    return Path(parts[0])
