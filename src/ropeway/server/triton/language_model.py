"""A served language model as a sequence model: each request appends to a held context.

The engine schedules the work, so there are no slots here. A sequence's state is its tokens.
"""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

import numpy as np

from ropeway.core.errors import (
    AdmissionTimeoutError,
    BackpressureError,
    EngineClosedError,
    ExecutionError,
    RopewayError,
)
from ropeway.core.request import GenerationRequest
from ropeway.core.sequence import Sequence, SequenceTable
from ropeway.engine.backend import Backend, GenerationHandle
from ropeway.engine.sequence import SequenceContext
from ropeway.server.access import Caller
from ropeway.server.http.offload import Offload
from ropeway.server.triton.text_requests import (
    TextRequest,
    read_text_request,
    text_config,
    text_outputs,
)
from ropeway.serving.entry import ModelEntry
from ropeway.serving.registry import ModelRegistry
from ropeway.serving.served_model import ServedModel
from ropeway.tensor_models.errors import MissingSequenceIdError, cancelled_error
from ropeway.tensor_models.local_model import LocalModel
from ropeway.tensor_models.persistence.store import SequenceStore
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.tensors import Tensors, from_array, to_array

logger = logging.getLogger(__name__)

MAX_OPEN_SEQUENCES = 10_000

_Result = TypeVar("_Result")


@dataclass(slots=True, eq=False)
class _TextSequence(Sequence[Request]):
    context: SequenceContext | None = None
    """Opened by the first request that needs it."""
    backend: Backend | None = None
    """The context's. Each load of the model has another."""


class LanguageModel(LocalModel):
    can_answer_once = True

    def __init__(
        self,
        registry: ModelRegistry,
        entry: ModelEntry,
        max_idle_s: float,
        callers: Mapping[str | None, Caller],
        store: SequenceStore | None,
    ) -> None:
        sequences = SequenceTable(
            entry.name, max_idle_s, lambda id_: _TextSequence(id_, state=_state(()))
        )
        super().__init__(text_config(entry.name, max_idle_s), 1, sequences, store)
        self._registry = registry
        self._entry = entry
        self._offload = Offload("text-inputs")
        self._callers = callers
        self._queued: dict[Request, TextRequest] = {}
        self._handles: dict[Request, GenerationHandle] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_alive(self) -> bool:
        running = self._entry.running
        return running is None or running.backend.is_alive

    @property
    def is_ready(self) -> bool:
        """One that is not loaded is ready too, since a request loads it."""
        running = self._entry.running
        is_accepting = running.backend.is_accepting if running else True
        return not self.closed and self._registry.is_accepting and is_accepting

    def sequence_counts(self) -> dict[str, int]:
        counts = {"open": len(self._sequences.newest), "expired": self._sequences.expired_count}
        return super().sequence_counts() | counts

    async def close(self) -> None:
        self._stop_ticking()
        self._save_busy_sequences(self._sequences.holds.keys())
        for sequence in self._sequences.live:
            if sequence.context:
                sequence.context.close()
        for task in self._tasks:
            task.cancel()
        self._fail_open_requests(EngineClosedError("Server stopped before the request ended"))
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, request: Request, now: float) -> None:
        text = read_text_request(request, self._callers)
        if not request.sequence_id:
            if request.start or request.end:
                raise MissingSequenceIdError(self.name)
            self._spawn(self._serve(request, text, None))
            return
        if request.start:
            ids = self._sequences.newest
            if len(ids) >= MAX_OPEN_SEQUENCES and request.sequence_id not in ids:
                raise BackpressureError(
                    f"Exceeds maximum queue size: '{self.name}' has {len(ids)} open sequences"
                )
            self._abandon(request.sequence_id)  # Each START gets a context of its own.
        sequence = self._sequences.enqueue(request)
        self._queued[request] = text
        if len(sequence.queue) == 1 and not (sequence.running or sequence.is_blocked):
            self._spawn(self._serve_queue(sequence))

    def _cancel(self, request: Request) -> None:
        if handle := self._handles.get(request):
            handle.abort()

    def _dispatch(self, now: float) -> None:
        for idle, outcome in self._sequences.pop_idle(now):
            if outcome == "parked":
                self._save(idle.id, idle.state)
            self._end(idle)
        for sequence in self._sequences.pop_unblocked():
            self._spawn(self._serve_queue(sequence))
        self._tick_at(self._sequences.next_due_s, now)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve_queue(self, sequence: _TextSequence) -> None:
        # What follows a cancelled request would lack its text, so the sequence ends there.
        while sequence.queue and not sequence.queue[0].cancelled:
            request = sequence.running = sequence.queue.popleft()
            await self._serve(request, self._queued.pop(request), sequence)
            sequence.running = None
        if sequence.queue or not sequence.accepting:
            self._end(sequence)
        else:
            self._sequences.rest(sequence, monotonic())
        self._tick_soon()

    def _end(self, sequence: _TextSequence) -> None:
        self._sequences.remove(sequence)
        if sequence.context:
            sequence.context.close()
        for request in sequence.queue:
            del self._queued[request]
            self._respond(request, Response(error=cancelled_error()), monotonic())

    async def _serve(
        self, request: Request, text: TextRequest, sequence: _TextSequence | None
    ) -> None:
        request.started_s = monotonic()
        try:
            response = Response(await self._generate(request, text, sequence))
            self.statistics.executions[1].add(monotonic() - request.started_s)
        except RopewayError as error:
            response = Response(error=error)
        except Exception as cause:
            logger.exception("A request to '%s' failed", self.name)
            response = Response(error=ExecutionError.caused_by(cause))
        finally:
            if handle := self._handles.pop(request, None):
                handle.abort()
        self._respond(request, response, monotonic())

    async def _generate(
        self, request: Request, text: TextRequest, sequence: _TextSequence | None
    ) -> Tensors:
        if text.generation is None:
            return text_outputs("")
        deadline_s = request.arrived_s + request.timeout_us / 1e6 if request.timeout_us else None
        leasing = self._registry.lease(self.name, text.generation.priority)
        with await _by(deadline_s, leasing) as served:
            handle = await self._submit(served, request, text.generation, sequence)
            if deadline_s:
                await _by(deadline_s, handle.wait_admitted())
            unsent = text.echo
            async for chunk in handle:
                unsent += chunk.text
                if text.streams and unsent and not chunk.finish_reason:
                    self._respond(request, Response(text_outputs(unsent), final=False), monotonic())
                    unsent = ""
        outputs = text_outputs(unsent, handle.result())
        if sequence and sequence.context:
            sequence.state = _state(sequence.context.token_ids)
        return outputs

    async def _submit(
        self,
        served: ServedModel,
        request: Request,
        generation: GenerationRequest,
        sequence: _TextSequence | None,
    ) -> GenerationHandle:
        if sequence and sequence.backend is not served.backend:
            token_ids = to_array(sequence.state["token_ids"]).tolist()
            sequence.context, sequence.backend = served.open_sequence(token_ids), served.backend
        context = sequence.context if sequence else None
        prepared = await self._offload.in_thread(
            request.input_bytes, (context or served.pipeline).prepare, generation
        )
        if request.cancelled:
            raise cancelled_error()
        handle = self._handles[request] = (context or served.backend).submit(prepared)
        return handle


def _state(token_ids: tuple[int, ...]) -> Tensors:
    return {"token_ids": from_array(np.array(token_ids, np.int32))}


async def _by(deadline_s: float | None, waiting: Awaitable[_Result]) -> _Result:
    try:
        async with asyncio.timeout(deadline_s and deadline_s - monotonic()):
            return await waiting
    except TimeoutError:
        raise AdmissionTimeoutError("Request timeout expired") from None
