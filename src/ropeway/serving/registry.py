"""The registry of the language models that one server serves."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from dataclasses import dataclass
from time import monotonic

from ropeway.core.errors import (
    AdmissionTimeoutError,
    BackpressureError,
    EngineClosedError,
    ModelLoadError,
    RopewayError,
)
from ropeway.core.priority import Priority
from ropeway.engine.backend import Backend
from ropeway.engine.settings import EngineSettings
from ropeway.serving.entry import ModelEntry, ModelLoader, ModelRecord, RunningModel
from ropeway.serving.errors import ModelNotFoundError, NoRoomError
from ropeway.serving.residency import Action, Claim, Grant, Load, Residency, Unload
from ropeway.serving.response_store import ResponseStore
from ropeway.serving.served_model import ServedModel
from ropeway.serving.spec import ModelSpec

logger = logging.getLogger(__name__)

RETRY_AFTER_FAILURE_S = 5.0
"""Meanwhile a model's clients get the same error, and displace no model that works."""
_LONGEST_SLEEP_S = 3600.0
_STOPPING = "The server is shutting down, and takes no new requests."


@dataclass(frozen=True, slots=True)
class _Lease(AbstractContextManager[ServedModel]):
    model: ServedModel
    release: Callable[[], None]

    def __enter__(self) -> ServedModel:
        return self.model

    def __exit__(self, *exc_info: object) -> None:
        self.release()


class ModelRegistry:
    """Served models by name. It loads and unloads them as a `Residency` decides.

    It lives on the server's event loop. `discover` blocks, and lists the models that there are now.
    """

    def __init__(
        self,
        loader: ModelLoader,
        responses: ResponseStore,
        *,
        max_loaded: int | None = None,
        aging_s: float = EngineSettings.priority_aging_ms / 1000,
        discover: Callable[[], Sequence[ModelSpec]] | None = None,
    ) -> None:
        self.responses = responses
        self.records: dict[str, ModelRecord] = {}
        """By each model's first name."""
        self.pinned: RunningModel | None = None
        """The only model, if it is pinned. Its requests need no lease."""
        self.is_accepting = True
        self._loader = loader
        self._discover = discover
        self._discovering = asyncio.Lock()
        self._residency = Residency(max_loaded, aging_s)
        self._entries: dict[str, ModelEntry] = {}
        self._grants: dict[Claim, asyncio.Future[None]] = {}
        self._changes: set[asyncio.Task[None]] = set()
        self._loading: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def __iter__(self) -> Iterator[ModelEntry]:
        return iter(list(self._entries.values()))

    @property
    def backends(self) -> list[Backend]:
        """Of the models that are loaded."""
        loaded = (record.running for record in list(self.records.values()))
        return [running.backend for running in loaded if running]

    def add(self, spec: ModelSpec, running: RunningModel | None = None) -> None:
        """Serves a model under each of its names. One that is pinned comes `running`."""
        record = self.records.setdefault(spec.name, ModelRecord(spec))
        if running:
            self.pinned = running
            _note_loaded(record, running)
        for name in (*spec.names, *spec.adapter_names):
            self._entries.setdefault(name, ModelEntry(name, record))

    async def refresh(self) -> None:
        """Catches up with what has been pulled or removed. A loaded model stays while it is."""
        if self._discover:
            async with self._discovering:
                specs = await asyncio.to_thread(self._discover)
            names = {spec.name for spec in specs}
            self._entries = {e.name: e for e in self if e.name in names or e.running}
            for spec in specs:
                self.add(spec)

    def find(self, name: str | None) -> ModelEntry:
        """A request that names no model gets the first. Ollama's clients add `:latest`."""
        entries, name = self._entries, name or next(iter(self._entries), "")
        if entry := entries.get(name) or entries.get(name.removesuffix(":latest")):
            return entry
        served = ", ".join(map(repr, entries)) or "none"
        raise ModelNotFoundError(
            f"The model {name[:200]!r} does not exist. This server has {served}.", "model"
        )

    def served(self, entry: ModelEntry, waited_s: float = 0.0) -> ServedModel:
        """For a model that is pinned or leased."""
        running, arguments = entry.running, entry.spec.template_arguments
        assert running
        pipeline = running.pipeline.for_adapter(entry.adapter)
        return ServedModel(
            entry.name, pipeline, running.backend, arguments, self.responses, waited_s
        )

    async def lease(
        self,
        name: str | None,
        priority: Priority = Priority.NORMAL,
        keep_alive_s: float | None = None,
    ) -> AbstractContextManager[ServedModel]:
        """Waits until the model is loaded, which it stays until the lease is left.

        The wait has the bound and the timeout of the model's own queue.
        """
        try:
            entry = self.find(name)
        except ModelNotFoundError:
            await self.refresh()
            entry = self.find(name)
        if entry.spec.keep_alive_s is None:
            return nullcontext(self.served(entry))
        self._require_loadable(entry.record)
        seconds = entry.spec.keep_alive_s if keep_alive_s is None else keep_alive_s
        claim = self._residency.claim(
            entry.spec.name, priority, seconds, monotonic(), is_default=keep_alive_s is None
        )
        granted = self._grants[claim] = asyncio.get_running_loop().create_future()
        try:
            self._act()
            asked_s = monotonic()
            if not claim.is_granted:
                await self._wait(granted, entry.spec)
            return _Lease(self.served(entry, monotonic() - asked_s), lambda: self._release(claim))
        except BaseException:
            self._release(claim)
            raise
        finally:
            del self._grants[claim]

    def unload_when_idle(self, name: str | None) -> None:
        """Does nothing to a model that is pinned."""
        self._residency.unload_when_idle(self.find(name).spec.name)
        self._act()

    def expires_in_s(self, entry: ModelEntry) -> float:
        """Of a model that is loaded."""
        if entry.spec.is_pinned:
            return math.inf
        return self._residency.expires_in_s(entry.spec.name, monotonic())

    def waiting_count(self, spec: ModelSpec) -> int:
        return sum(claim.model == spec.name for claim in self._residency.waiting)

    async def identify(self, entry: ModelEntry) -> bytes | None:
        if entry.running is None:
            return await self._loader.identify(entry.spec)
        identity = entry.running.pipeline.model.identity
        return await asyncio.to_thread(identity) if identity else None

    async def drain(self, timeout_s: float) -> None:
        """Refuses new requests, and gives those that it has this long to end."""
        self.is_accepting = False
        if self.pinned:
            self.pinned.backend.stop_accepting()  # Readiness has failed, and a thread may be slow.
            await asyncio.to_thread(self.pinned.backend.drain, timeout_s)
            return
        deadline_s = monotonic() + timeout_s
        while self._residency.has_claims and monotonic() < deadline_s:
            await asyncio.sleep(0.02)

    async def aclose(self) -> None:
        """Closes every backend. The names stay, so that a late request is told why it failed."""
        self.is_accepting = False
        for claim in list(self._residency.waiting):
            self._residency.release(claim, monotonic())
            self._settle(claim, EngineClosedError(_STOPPING))
        if self._loading:  # Nobody waits for it any more, and it may take minutes.
            self._loading.cancel()
        while self._changes:
            await asyncio.wait(self._changes)
        if self._timer:
            self._timer.cancel()
        loaded = (record.running for record in self.records.values())
        await asyncio.gather(*(asyncio.to_thread(running.close) for running in loaded if running))

    def _require_loadable(self, record: ModelRecord) -> None:
        if not self.is_accepting:
            raise EngineClosedError(_STOPPING)
        if record.failure and monotonic() < record.retry_at_s:
            raise _load_error(record)

    async def _wait(self, granted: asyncio.Future[None], spec: ModelSpec) -> None:
        if self.waiting_count(spec) > spec.settings.max_queue_size:
            raise BackpressureError(f"The queue for {spec.name!r} to be loaded is full.")
        timeout_ms = spec.settings.admission_timeout_ms
        try:
            async with asyncio.timeout(timeout_ms / 1000 if timeout_ms > 0 else None):
                await granted
        except TimeoutError:
            message = f"The model {spec.name!r} was not loaded within {timeout_ms:g} ms."
            raise AdmissionTimeoutError(message) from None

    def _release(self, claim: Claim) -> None:
        self._residency.release(claim, monotonic())
        self._act()

    def _act(self, decided: Sequence[Action] = ()) -> None:
        now = monotonic()
        for action in (*decided, *self._residency.plan(now)):
            match action:
                case Grant(claim):
                    self._settle(claim)
                case Load():
                    self._loading = self._spawn(self._load(self.records[action.model], action))
                case Unload(name):
                    self._spawn(self._unload(self.records[name]))
        if self._timer:
            self._timer.cancel()
        delay_s = min(self._residency.next_due_s - now, _LONGEST_SLEEP_S)
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._act)

    def _settle(self, claim: Claim, error: RopewayError | None = None) -> None:
        if (granted := self._grants[claim]).done():  # Cancelled, and about to be released.
            return
        if error:
            granted.set_exception(error)
        else:
            granted.set_result(None)

    def _spawn(self, change: Coroutine[None, None, None]) -> asyncio.Task[None]:
        # In a context of its own, since it is no part of the request that set it off.
        task = asyncio.create_task(change, context=Context())
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        return task

    async def _load(self, record: ModelRecord, order: Load) -> None:
        name, grants = order.model, list[Grant]()
        try:
            _note_loaded(record, await self._loader.load(record.spec, order))
            grants = self._residency.loaded(name, monotonic())
        except NoRoomError:
            self._residency.load_needs_room(name)
        except Exception as error:
            is_ours = isinstance(error, RopewayError)
            logger.error("Could not load %s: %s", name, error, exc_info=not is_ours)
            record.failure = str(error) if is_ours else "The server's log has the cause."
            record.retry_at_s = monotonic() + RETRY_AFTER_FAILURE_S
            record.load_counts["failed"] += 1
            for claim in self._residency.load_failed(name):
                self._settle(claim, _load_error(record))
        self._act(grants)

    async def _unload(self, record: ModelRecord) -> None:
        running, record.running = record.running, None
        assert running
        try:
            await asyncio.to_thread(running.close)
            logger.info("Unloaded %s", record.spec.name)
        finally:
            self._residency.unloaded(record.spec.name)
            self._act()


def _load_error(record: ModelRecord) -> ModelLoadError:
    return ModelLoadError(f"The model {record.spec.name!r} could not be loaded. {record.failure}")


def _note_loaded(record: ModelRecord, running: RunningModel) -> None:
    record.running, record.failure = running, None
    model = running.pipeline.model
    record.max_model_len, record.task = model.max_model_len, model.task
    record.load_counts["loaded"] += 1
