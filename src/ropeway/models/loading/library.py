"""The models on this machine: downloads in the Hub's cache, and Ropeway's own copies."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ropeway.compute.cpu.weight_cache import cache_folder
from ropeway.core.errors import ModelLoadError, RopewayError
from ropeway.models.checkpoint.folder import weight_files
from ropeway.models.loading.gguf_hub import cached_quants
from ropeway.models.loading.hub import (
    SMALL_FILES,
    cached_repository,
    hub_cache,
    require_supported,
)
from ropeway.models.loading.opening import local_path
from ropeway.models.loading.options import QUANTIZATIONS
from ropeway.models.loading.packed_copy import packed_copies
from ropeway.models.loading.quantized_copy import QuantizedCopy, copies_of, folder_of, read_copy

_PACKED = "packed"


@dataclass(frozen=True)
class PulledModel:
    """One name in the library, and the files that go if it is removed."""

    name: str
    """It loads by this name, with no download, unless it has a `problem` or is only a cache."""
    format: str
    paths: list[Path]
    hub_id: str | None = None
    """Set if its files are in the Hub's cache, which other programs share."""
    problem: str | None = None

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._files())

    @property
    def modified_s(self) -> float:
        return max(file.stat().st_mtime for file in self._files())

    def _files(self) -> set[Path]:
        found = (file for path in self.paths for file in (path, *path.rglob("*")))
        return {file.resolve() for file in found if file.is_file()}


def pulled_models() -> list[PulledModel]:
    """All that Ropeway can run, whichever program downloaded it, and its own leftovers."""
    found = list(_copies())
    for source, folder in packed_copies():
        found.append(PulledModel(packed_name(source), _PACKED, [folder]))
    for repository in hub_cache().glob("models--*"):
        found += _downloads(repository.name.removeprefix("models--").replace("--", "/"))
    return sorted(found, key=lambda model: model.name.lower())


def runnable_names() -> list[str]:
    return [
        model.name for model in pulled_models() if not model.problem and model.format != _PACKED
    ]


def packed_name(model: str) -> str:
    """The name of its packed copy, which is of no use without it."""
    return f"{model}:{_PACKED}"


def dependent_copies(model: PulledModel) -> list[QuantizedCopy]:
    """The quantized copies that were made from it, one for each format."""
    found = (copies_of(model.name, quantize) for quantize in QUANTIZATIONS)
    return [max(copies, key=lambda copy: copy.runs_alone) for copies in found if copies]


def remove(model: PulledModel) -> None:
    try:
        if model.hub_id:
            _remove_download(model.hub_id, model.paths)
            return
        for path in model.paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    except OSError as error:
        raise RopewayError(f"Could not remove {model.name}: {error}") from None


def _copies() -> Iterator[PulledModel]:
    files_by_name = defaultdict(list)
    for file in cache_folder().glob("*-*-*.weights"):
        copy = read_copy(file)
        files_by_name[copy.name if copy else file.name].append((file, copy))
    for name, files in files_by_name.items():
        runs = any(copy and (copy.runs_alone or local_path(copy.model)) for _, copy in files)
        paths = [path for file, _ in files for path in (file, folder_of(file))]
        quantize = paths[0].name.split("-")[1]
        yield PulledModel(name, quantize, paths, problem=None if runs else "out of date")


def _downloads(hub_id: str) -> Iterator[PulledModel]:
    for quant, paths in cached_quants(hub_id).items():
        name = f"{hub_id}:{quant}"
        yield PulledModel(name, "gguf", paths, hub_id, None if local_path(name) else "incomplete")
    paths = []
    for snapshot in cached_repository(hub_id).glob("snapshots/*/"):
        try:
            require_supported(snapshot / "config.json")
            paths += _files_of(snapshot)
        except ModelLoadError:  # Another program's.
            continue
    if paths:
        problem = None if local_path(hub_id) else "incomplete"
        yield PulledModel(hub_id, "safetensors", paths, hub_id, problem)


def _files_of(snapshot: Path) -> set[Path]:
    """Its weights, and its small files too unless weights in another format need those."""
    weights = {path for path in weight_files(snapshot) if path.exists()}
    small = {path for name in ("config.json", *SMALL_FILES) for path in snapshot.glob(name)}
    is_shared = any(path.is_file() for path in set(snapshot.rglob("*")) - weights - small)
    return weights if is_shared else weights | small


def _remove_download(hub_id: str, paths: list[Path]) -> None:
    """By the Hub's client, which knows the blobs that revisions and repositories share."""
    from huggingface_hub import scan_cache_dir

    cache, repository = scan_cache_dir(hub_cache()), cached_repository(hub_id)
    revisions = [r for repo in cache.repos if repo.repo_id == hub_id for r in repo.revisions]
    named = {hub_cache().resolve() / path.relative_to(hub_cache()) for path in paths}
    files = [file for revision in revisions for file in revision.files if file.file_path in named]
    if not files:
        raise RopewayError(f"{repository} is damaged, so nothing in it was removed.")
    cache.delete_files(*files).execute()
    if not any(path.is_file() for path in repository.glob("snapshots/**/*")):
        shutil.rmtree(repository)  # Its refs, and what an interrupted download left.
