"""The served language model as a sequence model: each request appends to a held context.

The engine schedules the work, so there are no slots here. A sequence's life is otherwise that of
the sequence batcher's, with its tokens as its state.
"""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field
from time import monotonic

import numpy as np

from ropeway.core.errors import (
    AdmissionTimeoutError,
    BackpressureError,
    EngineClosedError,
    ExecutionError,
    RopewayError,
)
from ropeway.engine.bulk import GenerationHandle
from ropeway.engine.engine import InferenceEngine
from ropeway.engine.sequence import GenerationSequence
from ropeway.server.access import Caller
from ropeway.server.http.offload import Offload
from ropeway.server.triton.text_requests import (
    TextRequest,
    read_text_request,
    text_config,
    text_outputs,
)
from ropeway.tensor_models.errors import MissingSequenceIdError, UnknownSequenceError
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.request import Request, Response, SequenceId
from ropeway.tensor_models.scheduling.scheduler import cancelled_error
from ropeway.tensor_models.tensors import Tensors, from_array, to_array

logger = logging.getLogger(__name__)

MAX_OPEN_SEQUENCES = 10_000


@dataclass(slots=True, eq=False)
class _Line:
    """The requests of one id, and the context of the sequence that is under way."""

    id: SequenceId
    token_ids: tuple[int, ...] | None = None
    """The context as of the last answered request. None if no sequence is under way."""
    context: GenerationSequence | None = None
    """Opened by the first request that needs it."""
    queue: deque[tuple[Request, TextRequest]] = field(default_factory=deque)
    accepting: bool = True
    """False from when an END arrives until a START does."""
    is_running: bool = False
    idle_timer: asyncio.Handle | None = None

    def reset(self, token_ids: tuple[int, ...] | None) -> None:
        if self.context:
            self.context.close()
        self.token_ids, self.context = token_ids, None


class LanguageModel(Model):
    can_answer_once = True

    def __init__(
        self, name: str, engine: InferenceEngine, max_idle_s: float, callers: Iterable[Caller]
    ) -> None:
        super().__init__(text_config(name, max_idle_s), 1)
        self._expired_count = 0
        self._engine = engine
        self._offload = Offload("text-inputs")
        self._max_idle_s = max_idle_s
        self._callers = {caller.id: caller for caller in callers}
        self._lines: dict[SequenceId, _Line] = {}
        self._holds = Counter[SequenceId]()
        self._handles: dict[Request, GenerationHandle] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._saves_idle = False

    @property
    def is_alive(self) -> bool:
        return self._engine.is_alive

    @property
    def is_ready(self) -> bool:
        return not self.closed and self._engine.is_accepting

    def sequence_counts(self) -> dict[str, int]:
        return {"open": len(self._lines), "expired": self._expired_count}

    def save_sequences(self) -> None:
        self._saves_idle = self.shelf is not None
        for line in list(self._lines.values()):
            self._rest(line)

    def hold_sequence(self, sequence_id: SequenceId) -> None:
        self._holds[sequence_id] += 1
        if line := self._lines.get(sequence_id):
            self._rest(line)

    def release_sequence(self, sequence_id: SequenceId) -> None:
        self._holds[sequence_id] -= 1
        if not self._holds[sequence_id]:
            del self._holds[sequence_id]
        if line := self._lines.get(sequence_id):
            self._rest(line)

    async def close(self) -> None:
        self.closed = True
        for line in list(self._lines.values()):
            if self._saves_idle and line.accepting and not any(r.start for r, _ in line.queue):
                self._save(line)  # Its request has run out of time, and so adds nothing.
            else:
                self._end(line)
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
        line = self._lines.get(request.sequence_id)
        if not request.start and not (line and line.accepting):
            raise UnknownSequenceError(request.sequence_id, self.name)
        if line is None:
            if len(self._lines) >= MAX_OPEN_SEQUENCES:
                raise BackpressureError(
                    f"Exceeds maximum queue size: '{self.name}' has {len(self._lines)} open "
                    "sequences"
                )
            line = self._lines[request.sequence_id] = _Line(request.sequence_id)
        line.queue.append((request, text))
        line.accepting = not request.end
        if not line.is_running:
            line.is_running = True
            self._rest(line)
            self._spawn(self._serve_line(line))

    def _cancel(self, request: Request) -> None:
        if handle := self._handles.get(request):
            handle.abort()

    def _abandon(self, sequence_id: SequenceId) -> None:
        if line := self._lines.get(sequence_id):
            line.accepting = False
            self._rest(line)

    def _resume(self, sequence_id: SequenceId, state: Tensors) -> None:
        token_ids = tuple(to_array(state["token_ids"]).tolist())
        line = self._lines[sequence_id] = _Line(sequence_id, token_ids)
        # Later, since the requests that it was fetched for come first.
        line.idle_timer = asyncio.get_running_loop().call_later(0, self._rest, line)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve_line(self, line: _Line) -> None:
        while line.queue:
            request, text = line.queue.popleft()
            if request.start:
                line.reset(())
            if request.cancelled:  # What follows would lack its text, so the sequence ends.
                line.reset(None)
            if line.token_ids is None:
                self._respond(request, Response(error=cancelled_error()), monotonic())
                continue
            await self._serve(request, text, line)
            if request.end:
                line.reset(None)
        line.is_running = False
        self._rest(line)

    def _rest(self, line: _Line) -> None:
        """Stop the idle timer. If nothing runs, then end the line, or time it anew."""
        if line.idle_timer:
            line.idle_timer.cancel()
        if line.is_running or self.closed:
            return
        if line.token_ids is None or not line.accepting:
            self._end(line)
        elif line.id not in self._holds:
            if self._saves_idle:
                self._save(line)
            else:
                loop = asyncio.get_running_loop()
                line.idle_timer = loop.call_later(self._max_idle_s, self._expire, line)

    def _save(self, line: _Line) -> None:
        if line.token_ids is not None:
            token_ids = from_array(np.array(line.token_ids, np.int32))
            self._shelve(line.id, {"token_ids": token_ids}, lambda: None)
        self._end(line)

    def _expire(self, line: _Line) -> None:
        self._expired_count += 1
        self._end(line)

    def _end(self, line: _Line) -> None:
        del self._lines[line.id]
        if line.idle_timer:
            line.idle_timer.cancel()
        line.reset(None)

    async def _serve(self, request: Request, text: TextRequest, line: _Line | None) -> None:
        request.started_s = monotonic()
        try:
            response = Response(await self._generate(request, text, line))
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

    async def _generate(self, request: Request, text: TextRequest, line: _Line | None) -> Tensors:
        if text.generation is None:
            return text_outputs("")
        target: InferenceEngine | GenerationSequence = self._engine
        if line:
            target = line.context = line.context or self._engine.open_sequence(line.token_ids or ())
        prepared = await self._offload.in_thread(
            request.input_bytes, target.prepare, text.generation
        )
        if request.cancelled:
            raise cancelled_error()
        handle = self._handles[request] = target.submit(prepared)
        if request.timeout_us:
            await _admitted(handle, request.arrived_s + request.timeout_us / 1e6 - monotonic())
        unsent = text.echo
        async for chunk in handle:
            unsent += chunk.text
            if text.streams and unsent and not chunk.finish_reason:
                self._respond(request, Response(text_outputs(unsent), final=False), monotonic())
                unsent = ""
        outputs = text_outputs(unsent, handle.result())
        if line and line.context:
            line.token_ids = line.context.token_ids
        return outputs


async def _admitted(handle: GenerationHandle, within_s: float) -> None:
    try:
        await asyncio.wait_for(handle.wait_admitted(), max(0.0, within_s))
    except TimeoutError:
        raise AdmissionTimeoutError("Request timeout expired") from None
