"""Digests of a model, under which what it computed can be saved and found again."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import xxhash

from ropeway.compute.cpu.weight_cache import cache_folder
from ropeway.compute.program import Program
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import Checkpoint, FileStamp
from ropeway.models.families.rope import rotations

_FILE_DIGEST_BYTES = 16
_READ_BYTES = 1 << 20


def deferred_fingerprint(
    checkpoint: Checkpoint,
    program: Program,
    arithmetic: Sequence[object],
    identity: Callable[[], bytes],
) -> Callable[[], bytes]:
    """Of everything on the model's side that decides the bits of KV pages and state slots.

    The function that it returns keeps neither the checkpoint nor the weights alive.
    """
    decisive = [checkpoint.config.fields, rotations(program), arithmetic, np.__version__]
    settings = json.dumps(decisive, sort_keys=True)
    return partial(_fingerprint, settings, identity)


def deferred_identity(checkpoint: Checkpoint) -> Callable[[], bytes]:
    """Of the weights' files alone. A stored format: later releases find saved sequences by it.

    It is worked out once, so the files may go after that. Before, their loss is a `ModelLoadError`.
    """
    return cache(partial(_identity, checkpoint.paths, checkpoint.stamps))


def _fingerprint(settings: str, identity: Callable[[], bytes]) -> bytes:
    from importlib.metadata import version

    release = f"{version('ropeway')} {settings}"
    return hashlib.sha256(release.encode() + identity()).digest()


def _identity(paths: Sequence[Path], stamps: Sequence[FileStamp]) -> bytes:
    try:
        return hashlib.sha256(b"".join(map(_file_digest, paths, stamps))).digest()
    except OSError as error:
        raise ModelLoadError(
            f"The state directory needs a digest of the weights, which cannot be made: {error}. "
            "Load the model again once its files are readable and no longer changing."
        ) from error


def _file_digest(path: Path, stamp: FileStamp) -> bytes:
    """Of the contents, so that a copy matches. They are read once for each stamp."""
    note = cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(json.dumps(stamp).encode())
    _require_unchanged(path, stamp)
    with suppress(OSError):
        if len(noted := note.read_bytes()) == _FILE_DIGEST_BYTES:
            return noted
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            digest.update(piece)
    _require_unchanged(path, stamp)
    with suppress(OSError):  # It costs the next start some time, and nothing else.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(digest.digest())
    return digest.digest()


def _require_unchanged(path: Path, stamp: FileStamp) -> None:
    if FileStamp.of(path) != stamp:
        raise OSError(f"{path} has changed since it was loaded")
