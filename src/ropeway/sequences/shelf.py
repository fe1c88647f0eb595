"""Sequences that are on disk, and nowhere else.

A sequence is either live or on its model's shelf, never both: its record is deleted, and that is
on the disk, before its next request runs. So whenever a kill comes, a record that is there holds
the state after the last request that was answered.
"""

import asyncio
import json
import logging
from collections.abc import Callable
from itertools import islice
from typing import TypeAlias

from ropeway.sequences.request import SequenceId
from ropeway.sequences.tensors import Tensors
from ropeway.storage.errors import StorageError
from ropeway.storage.records import Records

logger = logging.getLogger(__name__)

Taken: TypeAlias = Tensors | StorageError | None
"""None if the record turned out to be damaged or gone."""

_WRITES_A_ROUND = 64  # Few enough that a request for a shelved sequence does not wait long.


class Shelf:
    """Called on the event loop. The files are read and written on another thread, in rounds."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._unwritten: dict[str, tuple[Tensors, Callable[[], None]]] = {}
        self._writing: dict[str, tuple[Tensors, Callable[[], None]]] = {}
        self._wanted: list[tuple[str, Callable[[Taken], None]]] = []
        self._worker: asyncio.Task[None] | None = None
        self._is_failing = False

    def __len__(self) -> int:
        """Those that would outlast a kill."""
        return len(self._records)

    def holds(self, sequence_id: SequenceId) -> bool:
        if not (self._worker or len(self._records)):
            return False
        key = _key(sequence_id)
        return key in self._unwritten or key in self._writing or key in self._records

    def put(self, sequence_id: SequenceId, state: Tensors, on_lost: Callable[[], None]) -> None:
        """`on_lost` is called if it cannot be saved."""
        self._unwritten[_key(sequence_id)] = state, on_lost
        self._wake()

    def take(self, sequence_id: SequenceId, on_taken: Callable[[Taken], None]) -> None:
        """Remove a sequence, and hand over its state in a later turn of the loop."""
        key = _key(sequence_id)
        if unwritten := self._unwritten.pop(key, None):
            asyncio.get_running_loop().call_soon(on_taken, unwritten[0])
        else:
            self._wanted.append((key, on_taken))
            self._wake()

    async def settle(self) -> None:
        """Wait until everything asked for has been done."""
        while self._worker:
            await asyncio.shield(self._worker)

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
        found = await asyncio.to_thread(self._remove, [key for key, _ in wanted])
        for key, on_taken in wanted:
            asyncio.get_running_loop().call_soon(on_taken, found.pop(key, None))

    async def _write(self) -> None:
        keys = list(islice(self._unwritten, _WRITES_A_ROUND))
        self._writing = {key: self._unwritten.pop(key) for key in keys}
        errors = await asyncio.to_thread(self._save)
        written, self._writing = self._writing, {}
        if errors and not self._is_failing:
            logger.error("Sequences end in place of being saved: %s", next(iter(errors.values())))
        self._is_failing = bool(errors)
        for key in errors:
            written[key][1]()

    def _remove(self, keys: list[str]) -> dict[str, Taken]:
        values = {key: self._records.get(key) for key in keys}
        try:
            self._records.delete(*values)
        except StorageError as error:
            logger.error("Sequences cannot be resumed: %s", error)
            return dict.fromkeys(keys, error)
        return {key: _decoded(value) for key, value in values.items() if value is not None}

    def _save(self) -> dict[str, StorageError]:
        errors = {}
        for key, (state, _) in self._writing.items():
            try:
                # A record that a power cut tears is refused later, which is safe. So do not wait.
                self._records.put(key, _encoded(state), sync=False)
            except StorageError as error:
                errors[key] = error
        return errors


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
