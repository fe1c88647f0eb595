"""Keeps the Responses API's responses, each for the caller who made it.

A response is two records of one name. Its turn has the items that it added to its conversation, and
names the turn before. Its head has the rest. A response exists as long as its head does, and a turn
as long as it has a head or a later turn. So deleting writes nothing, and works on a full disk.
"""

import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypedDict

import orjson

from ropeway.storage.errors import StorageError
from ropeway.storage.records import Records, name_of
from ropeway.storage.temporary_records import TemporaryRecords

if TYPE_CHECKING:
    from ropeway.storage.directory import StateDirectory

logger = logging.getLogger(__name__)

MAX_AGE_DAYS = 30  # As at OpenAI.
MAX_TEMPORARY_BYTES = 5 << 30  # For heads, and as much for turns.
SWEEP_INTERVAL_S = 600


class StoredResponse(TypedDict):
    response: dict[str, Any]
    input: list[Any]
    """The items that the response answers, after those of the turn that it names."""
    cache_salt: str | None
    """As the client gave it."""


class ResponseStore:
    """In the state directory, or else for the life of the process. Safe to call from any thread.

    Calls may block, and raise `StorageError`. `caller` is a caller's id, or None without API keys.
    `holds_pages` says whether the engine's disk tier is in this same directory.
    """

    def __init__(
        self, directory: "StateDirectory | None" = None, *, holds_pages: bool = True
    ) -> None:
        max_age_s = MAX_AGE_DAYS * 86_400
        self._heads: Records | TemporaryRecords
        self._turns: Records | TemporaryRecords
        self._whole: Records | None = None
        """The first release's: one record a response, with all of its conversation as `input`."""
        if directory:
            self._heads = directory.records("response-heads", max_age_s=max_age_s)
            self._turns = directory.records("response-turns")
            self._whole = directory.records("responses", max_age_s=max_age_s)
        else:
            self._heads = TemporaryRecords(MAX_TEMPORARY_BYTES, max_age_s)
            self._turns = TemporaryRecords(MAX_TEMPORARY_BYTES)
        self.outlasts_process = directory is not None
        self._pages = directory.pages if directory and holds_pages else None
        self._lock = threading.Lock()
        """Held to add or remove a turn."""
        self._parents: dict[bytes, bytes | None] = {}
        self._child_counts = Counter[bytes | None]()
        self._unread = self._turns.names()
        """Turns that are not in `_parents` yet. Any other turn may be one's parent."""
        self._reading = threading.Lock()

    def page_owner(self, caller: str | None, response_id: str) -> str | None:
        """KV pages saved under this go when the response does. None if none can be reached."""
        return _name(caller, response_id).hex() if self._pages else None

    def put(self, caller: str | None, stored: StoredResponse, earlier: Sequence[Any] = ()) -> None:
        """`earlier` is the `history` of the response that this one continues."""
        response = stored["response"]
        name, previous_id = _name(caller, response["id"]), response.get("previous_response_id")
        head = {"response": response | {"output": None}, "cache_salt": stored["cache_salt"]}
        with self._lock:
            parent, items = _name(caller, previous_id) if previous_id else None, stored["input"]
            if parent is None or parent not in self._turns:  # Whole, or deleted meanwhile.
                parent, items = None, [*earlier, *items]
            turn = {"parent": parent and parent.hex(), "input": items, "output": response["output"]}
            self._link(name, parent)
            try:
                self._turns.put(name, orjson.dumps(turn))
                self._heads.put(name, orjson.dumps(head))
            except StorageError as error:
                with suppress(StorageError):  # What is left is for a sweep.
                    self._heads.delete(name)
                    self._remove_turn(name)
                    self._discard_pages(name)
                error.args = (f"The response was not stored: {error}",)
                raise

    def get(self, caller: str | None, response_id: str) -> StoredResponse | None:
        name = _name(caller, response_id)
        if (head := _read(self._heads, name)) and (turn := _read(self._turns, name)):
            response = head["response"] | {"output": turn["output"]}
            return {"response": response, "input": turn["input"], "cache_salt": head["cache_salt"]}
        whole: StoredResponse | None = _read(self._whole, name)
        return whole

    def history(self, caller: str | None, response_id: str) -> list[Any] | None:
        """The items of the conversation that ends in this response. None unless all are there."""
        name = _name(caller, response_id)
        if name not in self._heads:
            whole = _read(self._whole, name)
            return [*whole["input"], *whole["response"]["output"]] if whole else None
        turns = [_read(self._turns, name)]
        while turns[-1] and (parent := _parent_of(turns[-1])):
            turns.append(_read(self._turns, parent))
        if turns[-1] is None:
            return None
        return [item for turn in reversed(turns) for item in (*turn["input"], *turn["output"])]

    def delete(self, caller: str | None, response_id: str) -> bool:
        """Whether it was there."""
        name = _name(caller, response_id)
        if self._whole is not None and name in self._whole:
            if self._pages:
                self._pages.discard_unmarked()
            return self._whole.delete(name)
        if name not in self._heads:
            return False
        self._read_links()
        with self._lock:
            was_there = name in self._heads
            self._heads.delete(name)
            self._discard_pages(name)
            self._collect(name)
        return was_there

    def sweep(self) -> None:
        """Remove what expired responses, requests that failed, and kills have left behind."""
        self._heads.drop_expired()
        if self._whole is not None:
            self._whole.drop_expired()
            if self._pages and not len(self._whole):
                self._pages.discard_unmarked()
        heads = self._heads.names()
        if self._pages:  # A running request's go too, and are saved again when it ends.
            self._pages.discard_orphans([name.hex() for name in heads])
        for name in sorted(set(self._turns.names()).difference(heads)):
            self._read_links()
            with self._lock:
                self._collect(name)

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """Sweeps in a thread: now, at intervals, and at the end."""
        stopped = threading.Event()

        def keep_sweeping() -> None:
            self._try_sweep()
            while not stopped.wait(SWEEP_INTERVAL_S):
                self._try_sweep()
            self._try_sweep()

        thread = threading.Thread(target=keep_sweeping, name="ropeway-sweep", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def _try_sweep(self) -> None:
        try:
            self.sweep()
        except StorageError as error:
            logger.error("Could not clear away old responses, and will try again: %s", error)

    def _read_links(self) -> None:
        """This reads every turn once, so it is put off until one may have to be removed."""
        with self._reading:
            while self._unread:
                turn = _read(self._turns, self._unread[-1])
                with self._lock:
                    self._link(self._unread.pop(), _parent_of(turn) if turn else None)

    def _link(self, name: bytes, parent: bytes | None) -> None:
        self._parents[name] = parent
        self._child_counts[parent] += 1

    def _collect(self, name: bytes | None) -> None:
        """Remove this turn and those before it, back to the last that is needed."""
        while name and self._is_unneeded(name):
            name = self._remove_turn(name)

    def _is_unneeded(self, name: bytes) -> bool:
        return name in self._parents and not self._child_counts[name] and name not in self._heads

    def _remove_turn(self, name: bytes) -> bytes | None:
        """Returns its parent."""
        self._turns.delete(name)
        parent = self._parents.pop(name)
        self._child_counts[parent] -= 1
        del self._child_counts[name]
        return parent

    def _discard_pages(self, name: bytes) -> None:
        """They go with the head, not the turn: they also hold its instructions and tools."""
        if self._pages:
            self._pages.discard_owned_by(name.hex())


def _name(caller: str | None, response_id: str) -> bytes:
    return name_of(f"{caller or ''}/{response_id}")


def _read(records: Records | TemporaryRecords | None, name: bytes) -> Any:
    data = None if records is None else records.get(name)
    return None if data is None else orjson.loads(data)


def _parent_of(turn: dict[str, Any]) -> bytes | None:
    return bytes.fromhex(turn["parent"]) if turn["parent"] else None
