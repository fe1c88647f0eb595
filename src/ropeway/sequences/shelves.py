"""Gives each model a shelf that no other model, and no changed form of itself, can read."""

import asyncio
import json
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256
from pathlib import Path

import xxhash

from ropeway.sequences.config.checks import PARKING_PARAMETER
from ropeway.sequences.config.messages import Message, datatype_of
from ropeway.sequences.config.reading import CONFIG_FILE
from ropeway.sequences.shelf import Shelf
from ropeway.storage.directory import StateDirectory

logger = logging.getLogger(__name__)

MAX_AGE_S = 30 * 86_400
_KIND_PREFIX = "sequences-"
_READ_BYTES = 1 << 20


class Shelves:
    def __init__(self, directory: StateDirectory, callers: Sequence[str]) -> None:
        self._directory = directory
        # Several keys each have ids of their own. A lone key, or none, has them all.
        self._owner = "several" if len(callers) > 1 else "".join(callers)
        self._shelves: dict[str, Shelf] = {}
        for kind in directory.record_kinds(_KIND_PREFIX):  # Old ones go, even of a removed model.
            directory.records(kind, max_age_s=MAX_AGE_S)

    def open(self, name: str, identity: bytes) -> Shelf:
        """`identity` changes whenever the model does."""
        kind = _prefix(name) + sha256(identity + self._owner.encode()).hexdigest()[:32]
        if kind not in self._shelves:
            self._shelves[kind] = Shelf(self._directory.records(kind, max_age_s=MAX_AGE_S))
        return self._shelves[kind]

    async def drop_others(self, name: str, kept: Collection[Shelf | None]) -> None:
        """Its clients will start again, so if the old model came back its state would be stale."""
        for kind in self._directory.record_kinds(_prefix(name)):
            if kind in self._shelves and self._shelves[kind] in kept:
                continue
            self._shelves.pop(kind, None)
            if count := await asyncio.to_thread(self._directory.drop_records, kind):
                logger.warning(
                    "Dropped %d saved sequences of '%s': the model or the API key has changed",
                    count,
                    name,
                )


def _prefix(name: str) -> str:
    return f"{_KIND_PREFIX}{sha256(os.fsencode(name)).hexdigest()[:16]}-"


def identity_of(config: Message, folder: Path, version: int) -> bytes:
    """Of what gives a state its meaning: the files, and the settings that the model is shown.

    Instances, batch sizes, delays and the idle limit can be tuned without losing any sequence.
    """
    batching = config.sequence_batching
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    parameters.pop(PARKING_PARAMETER, None)
    settings = [
        version,
        config.default_model_filename,
        config.max_batch_size > 0,
        parameters,
        [[c.name, *(kind.data_type for kind in c.control)] for c in batching.control_input],
        [[t.name, datatype_of(t), *t.dims] for t in (*config.input, *config.output)],
        [[s.input_name, s.output_name, datatype_of(s), *s.dims] for s in batching.state],
    ]
    files = {
        path.relative_to(folder).as_posix(): _digest(path) for path in _files(folder, str(version))
    }
    return sha256(json.dumps([settings, files], sort_keys=True).encode()).digest()


def _files(folder: Path, version: str) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_top = parent == str(folder)
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__pycache__"))
            and not (is_top and name.isdecimal() and name != version)
        ]
        for name in names:
            path = Path(parent, name)
            if not name.startswith(".") and path != folder / CONFIG_FILE and path.is_file():
                yield path


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            digest.update(piece)
    return digest.hexdigest()
