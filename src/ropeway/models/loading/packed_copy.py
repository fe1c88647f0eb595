"""A bounded cache of weights that are only rearranged, so that a load can map them.

Unlike a quantized copy, a packed one is never needed. Each model has a folder under `packed/`,
with its name in one file, and its weights in one for each format and instruction set.
"""

import json
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import xxhash

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.executor import CpuProgram
from ropeway.compute.cpu.weight_cache import (
    LEAST_SLOW_BYTES,
    CachedWeights,
    cache_folder,
    remove_abandoned_files,
)
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import Checkpoint, FileStamp
from ropeway.models.checkpoint.sentence_transformers import module_folders
from ropeway.models.loading.quantized_copy import source_name

_log = logging.getLogger(__name__)

_LIMIT_VARIABLE, _DEFAULT_LIMIT_GB = "ROPEWAY_PACKED_CACHE_GB", 20
_NAME_FILE = "model"
# A file that was used since stays, or models that take turns would rewrite each other for ever.
_RECENT_S = 24 * 3600


def _source_digest() -> str:
    """Of the Python that decides what is packed, so that no edit or upgrade leaves a file stale."""
    package, digest = Path(__file__).parents[2], xxhash.xxh3_128()
    for folder, _, names in sorted([*os.walk(package / "models"), *os.walk(package / "compute")]):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


_SOURCE_DIGEST = _source_digest()  # Now, while the files are those that were imported.


def load_packed(program: CpuProgram, name: str, checkpoint: Checkpoint, dtype: str) -> None:
    """Maps the model's packed copy, or else packs its weights and has a copy written later."""
    limit_bytes = _limit_bytes()
    if not LEAST_SLOW_BYTES <= program.weight_bytes <= limit_bytes:
        program.load_weights()
        return
    source = source_name(name)
    folder = _root() / xxhash.xxh3_64_hexdigest(os.fsencode(source))
    path = folder / f"{dtype}-{program.cpu.instruction_set}.weights"
    files = [checkpoint.config.fields, checkpoint.stamps, _other_stamps(checkpoint)]
    key = json.dumps([_SOURCE_DIGEST, _native.KERNEL_VERSION, path.name, files], sort_keys=True)
    program.load_weights(CachedWeights(path, key, partial(_make_room, path, source, limit_bytes)))
    with suppress(OSError):
        os.utime(path)


def packed_copies() -> Iterator[tuple[str, Path]]:
    """Each model's Hub name or path, and its folder."""
    for folder in _root().glob("*/"):
        with suppress(OSError):
            yield os.fsdecode((folder / _NAME_FILE).read_bytes()), folder


def _root() -> Path:
    return cache_folder() / "packed"


def _limit_bytes() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise ModelLoadError(f"{_LIMIT_VARIABLE} must be a number, 0 or more, not {text!r}.")


def _other_stamps(checkpoint: Checkpoint) -> list[FileStamp]:
    """Of the files that say how a model pools, and of an embedder's dense layers."""
    folders = {folder for _, folder in module_folders(checkpoint.path)} - {checkpoint.path}
    files = [*checkpoint.path.glob("*.json"), *(file for f in folders for file in f.glob("*"))]
    return [FileStamp.of(file) for file in sorted(files) if file.is_file()]


def _make_room(path: Path, source: str, limit_bytes: float, byte_count: int) -> bool:
    """Readies `path`'s folder, unless it would pass the limit or take half of the free disk."""
    try:
        _root().mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # It is stale or damaged.
        if not _evict(limit_bytes - byte_count) or shutil.disk_usage(_root()).free < 2 * byte_count:
            _log.info("There is no room in %s to keep the packed weights of %s", _root(), source)
            return False
        path.parent.mkdir(exist_ok=True)
        (path.parent / _NAME_FILE).write_bytes(os.fsencode(source))
    except OSError as error:
        _log.info("The packed weights of %s are not kept for the next start: %s", source, error)
        return False
    return True


def _evict(most_bytes: float) -> bool:
    """Removes the least recently used files until the rest fit, or none if that cannot be done."""
    for folder in _root().glob("*"):
        remove_abandoned_files(folder)
    now_s, kept_bytes, unused = time.time(), 0, []
    for file in _root().glob("*/*.*"):
        with suppress(FileNotFoundError):
            stat = file.stat()
            if now_s - stat.st_mtime > _RECENT_S:
                unused.append((stat.st_mtime, stat.st_size, file))
            else:
                kept_bytes += stat.st_size
    if kept_bytes > most_bytes:
        return False
    for _, size_bytes, file in sorted(unused, reverse=True):
        kept_bytes += size_bytes
        if kept_bytes > most_bytes:
            file.unlink(missing_ok=True)
            if not any(file.parent.glob("*.*")):
                shutil.rmtree(file.parent, ignore_errors=True)
    return True
