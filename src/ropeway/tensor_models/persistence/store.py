"""Sequences that are on disk, and nowhere else.

A sequence is either live or in its model's store, never both: its record is deleted, and that is
on the disk, before its next request runs. So whenever a kill comes, a record that is there holds
the state after the last request that was answered.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple, TypeAlias

from ropeway.core.sequence import SequenceId
from ropeway.storage.errors import StorageError
from ropeway.storage.records import Records
from ropeway.tensor_models.tensors import Tensors

logger = logging.getLogger(__name__)

Taken: TypeAlias = Tensors | StorageError | None
"""None if the record turned out to be damaged or gone. After an error it is still in the store."""

_WRITES_A_ROUND = 64  # Few enough that a request for a saved sequence does not wait long.
_MAX_REFUSED_BYTES = 256 << 20
_ENTRY_BYTES = 1024  # About what a sequence takes in memory, besides its tensors' data.


class Folder(NamedTuple):
    records: Records
    filed_id: Callable[[SequenceId], SequenceId | None] = lambda sequence_id: sequence_id
    """From the id that the model is shown. None if that sequence cannot be here."""


class _Unwritten(NamedTuple):
    state: Tensors
    on_lost: Callable[[], None] = lambda: None

    @property
    def size_bytes(self) -> int:
        return _ENTRY_BYTES + sum(len(tensor[2]) for tensor in self.state.values())


_Place: TypeAlias = tuple[Records, str]


class SequenceStore:
    """One model's saved sequences. Called on the event loop; a thread does the I/O, in rounds.

    It writes to the first folder, and reads from all. What the disk refuses waits in memory.
    """

    def __init__(self, *folders: Folder) -> None:
        self._folders = folders
        self._unwritten: dict[SequenceId, _Unwritten] = {}
        self._writing: dict[SequenceId, _Unwritten] = {}
        self._refused: dict[SequenceId, _Unwritten] = {}
        self._refused_bytes = 0
        self._wanted: list[tuple[SequenceId, Callable[[Taken], None]]] = []
        self._worker: asyncio.Task[None] | None = None
        self.write_error: StorageError | None = None
        """Why writes fail, while they do."""
        self.lost_count = 0
        """Sequences that were to be saved, and have ended."""

    def __len__(self) -> int:
        """Those that would outlast a kill."""
        return sum(len(folder.records) for folder in self._folders)

    def add_folder(self, folder: Folder) -> None:
        self._folders += (folder,)

    def holds(self, sequence_id: SequenceId) -> bool:
        if sequence_id in self._unwritten or sequence_id in self._writing:
            return True
        return sequence_id in self._refused or any(self._places(sequence_id))

    def put(self, sequence_id: SequenceId, state: Tensors, on_lost: Callable[[], None]) -> None:
        """`on_lost` is called if it can neither be saved nor wait in memory."""
        self._unwritten[sequence_id] = _Unwritten(state, on_lost)
        self._wake()

    def take(self, sequence_id: SequenceId, on_taken: Callable[[Taken], None]) -> None:
        """Remove a sequence, and hand over its state in a later turn of the loop."""
        if unwritten := self._take_from_memory(sequence_id):
            asyncio.get_running_loop().call_soon(on_taken, unwritten.state)
        else:
            self._wanted.append((sequence_id, on_taken))
            self._wake()

    async def settle(self) -> None:
        """Wait until everything asked for has been done, and what that has led to."""
        await asyncio.sleep(0)  # A state on its way to a model that has closed comes back.
        while self._worker:
            await asyncio.shield(self._worker)
            await asyncio.sleep(0)

    async def flush(self) -> int:
        """Try once more what the disk has refused. Returns how many are still only in memory."""
        if self._refused:
            self._unwritten |= self._refused
            self._refused, self._refused_bytes = {}, 0
            self._wake()
        await self.settle()
        return len(self._refused)

    def _places(self, sequence_id: SequenceId) -> Iterator[_Place]:
        for records, filed_id in self._folders:
            if len(records) and (filed := filed_id(sequence_id)) and _key(filed) in records:
                yield records, _key(filed)

    def _take_from_memory(self, sequence_id: SequenceId) -> _Unwritten | None:
        if refused := self._refused.pop(sequence_id, None):
            self._refused_bytes -= refused.size_bytes
        return self._unwritten.pop(sequence_id, refused)

    def _wake(self) -> None:
        self._worker = self._worker or asyncio.create_task(self._work())

    async def _work(self) -> None:
        try:
            while self._wanted or self._unwritten:
                if self._wanted:
                    await self._hand_over()
                if self._unwritten:
                    await self._write()
        finally:
            self._worker = None

    async def _hand_over(self) -> None:
        wanted, self._wanted = self._wanted, []
        found: dict[SequenceId, Taken] = {}
        places = {}
        for sequence_id, _ in wanted:
            if unwritten := self._take_from_memory(sequence_id):  # Its write has just failed.
                found[sequence_id] = unwritten.state
            else:
                places[sequence_id] = list(self._places(sequence_id))
        if error := await asyncio.to_thread(_remove, places, found):
            for sequence_id in places:
                state, found[sequence_id] = found[sequence_id], error
                if isinstance(state, dict) and not self.holds(sequence_id):
                    self._unwritten[sequence_id] = _Unwritten(state)  # Its file has gone already.
        for sequence_id, on_taken in wanted:
            asyncio.get_running_loop().call_soon(on_taken, found.pop(sequence_id, None))

    async def _write(self) -> None:
        ids = list(islice(self._unwritten, _WRITES_A_ROUND))
        self._writing = {sequence_id: self._unwritten.pop(sequence_id) for sequence_id in ids}
        keys = {one: _key(self._folders[0].filed_id(one) or one) for one in ids}
        errors = await asyncio.to_thread(self._save, keys)
        written, self._writing = self._writing, {}
        error = next(iter(errors.values()), None)
        if error and not self.write_error:
            logger.error("Sequences wait in memory, since they cannot be saved: %s", error)
        self.write_error = error or (self.write_error if self._refused else None)
        for sequence_id in errors:
            refused = written[sequence_id]
            if self._refused_bytes + refused.size_bytes > _MAX_REFUSED_BYTES:
                self.lost_count += 1
                refused.on_lost()
            else:
                self._refused[sequence_id] = refused
                self._refused_bytes += refused.size_bytes

    def _save(self, keys: dict[SequenceId, str]) -> dict[SequenceId, StorageError]:
        errors = {}
        for sequence_id, key in keys.items():
            value = _encoded(self._writing[sequence_id].state)
            try:
                # A record that a power cut tears is refused later, which is safe. So do not wait.
                self._folders[0].records.put(key, value, sync=False)
            except StorageError as error:
                errors[sequence_id] = error
        return errors


def _remove(
    places: dict[SequenceId, list[_Place]], found: dict[SequenceId, Taken]
) -> StorageError | None:
    """Read the records into `found`, and delete those that could be read. Returns why not."""
    keys: dict[Records, list[str]] = {}
    for sequence_id, own_places in places.items():
        found[sequence_id] = None
        for records, key in own_places[:1]:
            try:
                if (value := records.get(key)) is not None:
                    found[sequence_id] = _decoded(value)
            except StorageError as error:
                logger.error("A sequence cannot be resumed just now: %s", error)
                found[sequence_id] = error
        if not isinstance(found[sequence_id], StorageError):
            for records, key in own_places:
                keys.setdefault(records, []).append(key)
    try:
        for records, own_keys in keys.items():
            records.delete(*own_keys)
    except StorageError as error:
        logger.error("Sequences cannot be resumed just now: %s", error)
        return error
    return None


def _key(sequence_id: SequenceId) -> str:
    return f"string {sequence_id}" if isinstance(sequence_id, str) else f"integer {sequence_id}"


def _encoded(state: Tensors) -> bytes:
    layout = [[name, datatype, shape, len(data)] for name, (datatype, shape, data) in state.items()]
    return b"".join([json.dumps(layout).encode(), b"\n", *(tensor[2] for tensor in state.values())])


def _decoded(value: bytes) -> Tensors:
    state = {}
    at = value.index(b"\n") + 1
    for name, datatype, shape, size in json.loads(value[:at]):
        state[name] = datatype, tuple(shape), value[at : at + size]
        at += size
    return state
