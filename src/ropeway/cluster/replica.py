"""One copy of the models, as a Serve deployment. It speaks no wire format: the router does."""

import asyncio
import logging
import math
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, suppress
from dataclasses import astuple, replace
from functools import partial
from itertools import count
from operator import sub
from time import monotonic
from weakref import WeakKeyDictionary

from prometheus_client.core import Metric

from ropeway.cluster import messages
from ropeway.cluster.node_share import memory_share_bytes, thread_count_of
from ropeway.compute.cpu.device import DEVICE
from ropeway.core.errors import EngineClosedError, ModelLoadError, RopewayError
from ropeway.core.request import GenerationRequest
from ropeway.server.dashboard.routes import dashboard_state
from ropeway.server.monitoring.engines import LocalEngines
from ropeway.server.monitoring.service import engine_monitor
from ropeway.server.settings import ServerSettings
from ropeway.server.triton.metrics import RepositoryCollector
from ropeway.serving.engine_loader import download
from ropeway.serving.registry import ModelRegistry
from ropeway.serving.residency import Load
from ropeway.serving.response_store import ResponseStore
from ropeway.serving.spec import ModelSpec
from ropeway.storage.directory import StateDirectory
from ropeway.storage.errors import DirectoryInUseError, StorageError
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.statistics import Timing

logger = logging.getLogger(__name__)

REPORT_INTERVAL_S = 1.0


class Replica:
    """The deployment's class. It runs the router's orders on its own engines and repository."""

    async def __init__(self, settings: ServerSettings, max_replicas: int) -> None:  # type: ignore[misc]
        log_to_stderr(settings.log_level)
        self._resources = ExitStack()
        self._engines = LocalEngines()
        self._registry = ModelRegistry(
            self._engines,
            ResponseStore(),  # Responses are the router's to keep.
            max_loaded=settings.max_loaded_models,
            aging_s=settings.repository.aging_s,
        )
        self._monitor = engine_monitor(self._registry, self._engines)
        self._controls_done: set[str] = set()
        directory = _claim_state_directory(settings)
        if directory:
            self._resources.enter_context(directory)
        self._saves_state = directory is not None
        self._directory_id = _id_of(directory) if directory else None
        self._repository = Repository(
            replace(
                settings.repository,
                callers={caller.id or "": caller.secret for caller in settings.keys.callers},
                callers_may_change=settings.keys.file is not None,
                state_directory=directory,
            )
        )
        if settings.models:
            threads = thread_count_of(settings)
            DEVICE.memory.limit_bytes = memory_share_bytes(threads, max_replicas)
        for spec in settings.models:
            await asyncio.to_thread(self._add, spec, directory)
        await self._repository.start()

    async def __call__(self, replica_id: str, order: messages.Order) -> AsyncIterator[object]:
        """`replica_id` is for the request router to read. To cancel the call is to abort."""
        try:
            async with aclosing(self._answers(order)) as answers:
                async for answer in answers:
                    yield answer
        except RopewayError as error:
            yield messages.Failure.of(error)

    async def check_health(self) -> None:
        if not (self._repository.is_alive and all(b.is_alive for b in self._registry.backends)):
            raise EngineClosedError("A model has stopped for good.")

    async def __del__(self) -> None:
        """Serve awaits this before it ends the process."""
        try:
            await self._repository.close()
        finally:
            await self._registry.aclose()
            await asyncio.to_thread(self._resources.close)

    def _add(self, spec: ModelSpec, directory: StateDirectory | None) -> None:
        path = directory.path if directory else None
        spec = replace(spec, settings=replace(spec.settings, state_dir=path, state_dir_size=None))
        if spec.is_pinned:
            self._registry.add(spec, self._engines.load_pinned(spec))
        else:
            download(spec)
            self._registry.add(replace(spec, keep_alive_s=math.inf))  # The router keeps the time.

    def _answers(self, order: messages.Order) -> AsyncGenerator[object]:
        match order:
            case messages.Generate():
                return self._generate(order)
            case messages.Infer():
                return self._infer(order)
            case messages.Watch():
                return self._watch(order)
        return self._answer_once(order)

    async def _answer_once(self, order: messages.Order) -> AsyncGenerator[object]:
        match order:
            case messages.Describe():
                yield self._catalogue()
            case messages.LoadModel():
                yield await self._load(order)
            case messages.UnloadModel(name):
                self._registry.unload_when_idle(name)
            case messages.Identify(name) if self._saves_state:
                yield await self._registry.identify(self._registry.find(name))
            case messages.Control():
                await asyncio.shield(self._control(order))
                yield self._catalogue()
            case messages.ShowDashboard():
                yield self._dashboard_state(order)
            case messages.ReleaseCache(key, salt):
                for backend in self._registry.backends:
                    backend.release_prompt_cache(key, salt)
            case messages.Abandon():
                self._repository.find(*order.model).abandon_sequence(order.sequence_id)
            case messages.FindEnded(ids):
                models = list(self._repository.models())
                yield [id_ for id_ in ids if not any(m.has_sequence(id_) for m in models)]
            case messages.Stop():
                await self._repository.close()

    async def _load(self, order: messages.LoadModel) -> messages.LoadedModel:
        """With the model's identity worked out, if it will be used: the router has no weights."""
        entry = self._registry.find(order.name)
        if not order.has_slot:
            await self._engines.load(entry.spec, Load(order.name, has_slot=False, is_alone=False))
        try:
            lease = await self._registry.lease(order.name)
        except ModelLoadError:  # The router's registry says which model it was.
            raise ModelLoadError(entry.record.failure) from None
        with lease as served:
            identity = await self._registry.identify(entry) if self._saves_state else None
            identify = partial(bytes, identity) if identity else None
            model = replace(served.pipeline.model, fingerprint=None, identity=identify)
            return messages.LoadedModel(model, self._engines.by_name[order.name].memory_bytes)

    async def _generate(self, order: messages.Generate) -> AsyncGenerator[messages.Progress]:
        request: GenerationRequest = order.request
        with await self._registry.lease(order.model, request.priority):
            engine = self._engines.by_name[order.model]
            if request.constraint:
                request = await asyncio.to_thread(engine.prepare, request)
            handle = engine.backend.adopt(request, order.request_id, order.choice, order.token_ids)
            try:
                await handle.wait_admitted()
                yield messages.Progress()
                unfinished_count = request.n if order.choice is None else 1
                while unfinished_count:
                    chunks = [await anext(handle)]
                    while handle.unread_chunk_count:
                        chunks.append(await anext(handle))
                    unfinished_count -= sum(chunk.finish_reason is not None for chunk in chunks)
                    result = None if unfinished_count else await asyncio.wrap_future(handle.future)
                    yield messages.Progress(chunks, result)
            finally:
                handle.abort()

    async def _infer(self, order: messages.Infer) -> AsyncGenerator[messages.Inferred]:
        model, request = self._repository.find(*order.model), Request(**order.fields)
        answers = asyncio.Queue[messages.Inferred]()

        def respond(response: Response) -> None:
            answer = messages.Inferred(replace(response, error=None), rows=request.rows)
            answer.failure = messages.Failure.of(response.error) if response.error else None
            answer.compute_s = monotonic() - request.started_s if request.started_s else 0.0
            answer.phases = request.phases
            answers.put_nowait(answer)

        request.respond = respond
        request.on_backlog = partial(answers.put_nowait, messages.Inferred(is_backlogged=True))
        self._repository.submit(model, request)
        try:
            if model.decoupled:  # Its sequence's next request need not wait for a response.
                yield messages.Inferred()
            while True:
                yield (answer := await answers.get())
                if answer.response and answer.response.final:
                    return
        finally:
            if not request.finished:
                model.cancel(request)
                if model.stateful and request.sequence_id:
                    model.abandon_sequence(request.sequence_id)

    async def _control(self, order: messages.Control) -> None:
        if order.id in self._controls_done:
            return
        self._controls_done.add(order.id)
        if order.loads:
            await self._repository.load(order.name, order.config_json)
        else:
            await self._repository.unload(order.name, order.with_steps)

    async def _watch(self, order: messages.Watch) -> AsyncGenerator[messages.Report]:
        for control in order.controls:
            try:
                await self._control(control)
            except RopewayError as error:
                logger.error("%s", error)
        reported = WeakKeyDictionary[Model, dict[int, Timing]]()
        while True:
            pools = [engine.kv_cache_pool for engine in list(self._engines.by_name.values())]
            models = list(self._repository.models())
            yield messages.Report(
                cache_tokens=sum(pool.total_pages * pool.page_tokens for pool in pools if pool),
                is_ready=self._repository.is_ready,
                has_live_sequences=any(model.has_live_sequences for model in models),
                index=self._index(),
                models={
                    (model.name, model.version): _state_of(model, reported.setdefault(model, {}))
                    for model in models
                },
                metrics=self._metrics(),
                fingerprints={
                    name: engine.pipeline.model.system_fingerprint()
                    for name, engine in list(self._engines.by_name.items())
                },
                directory_id=self._directory_id,
            )
            await asyncio.sleep(REPORT_INTERVAL_S)

    def _metrics(self) -> list[Metric]:
        ours = [metric for collector in self._monitor.collectors for metric in collector.collect()]
        return [*ours, *self._repository.custom_metrics.collect()]

    def _index(self) -> list[dict[str, str]]:
        with suppress(RopewayError):  # Its folder has gone, which does not stop what is loaded.
            return self._repository.index()
        return []

    def _catalogue(self) -> messages.Catalogue:
        models = list(self._repository.models())
        # A model with no state of its own may pass its sequences on to one that has.
        any_saves = any(model.store is not None for model in models)
        listings = {
            (m.name, m.version): messages.Listing(
                m.config.SerializeToString(),
                m.stateful,
                m.outlasts_restart if m.stateful else any_saves,
            )
            for m in models
        }
        return messages.Catalogue(listings, self._index())

    def _dashboard_state(self, order: messages.ShowDashboard) -> dict[str, object]:
        collectors = [*self._monitor.collectors, RepositoryCollector(self._repository)]
        return dashboard_state(collectors, self._monitor.timeline, order.poll)


def log_to_stderr(level: int) -> None:
    """Where Ray collects a process's log from."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    ours = logging.getLogger("ropeway")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(level)


def _claim_state_directory(settings: ServerSettings) -> StateDirectory | None:
    """The first that no replica has, so that a new one finds the cache of the one it replaces."""
    if settings.state_dir is not None:
        for number in count():
            with suppress(DirectoryInUseError):
                path = settings.state_dir / f"replica-{number}"
                return StateDirectory.open(path, settings.state_dir_size)
    return None


def _id_of(directory: StateDirectory) -> str | None:
    """A path would not do: it is the same on every node."""
    with suppress(StorageError):  # A full disk must not keep the replica from serving.
        records = directory.records("replica")
        if (stored := records.get("id")) is None:
            records.put("id", stored := uuid.uuid4().hex.encode())
        return stored.decode()
    return None


def _state_of(model: Model, reported: dict[int, Timing]) -> messages.ModelState:
    new_executions = {}
    for size, total in model.statistics.executions.items():
        if total != (before := reported.get(size, Timing())):
            new_executions[size] = Timing(*map(sub, astuple(total), astuple(before)))
            reported[size] = replace(total)
    return messages.ModelState(model.is_ready, model.sequence_counts(), new_executions)
