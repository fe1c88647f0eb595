"""The sequence batcher: the life of each sequence.

A live sequence is in exactly one place: behind an older sequence of the same id, in the backlog,
or in a slot. In a slot it is running a request, has one ready, or is idle. `_advance` moves it
among those three, and `_end` is the only way out, so a slot is freed once.

Where sequences are parked there is a fourth place: an idle one rests without a slot. At the idle
limit its state is handed to the caller, who brings it back with `resume`.
"""

import logging
from collections import deque
from itertools import count
from math import inf
from pathlib import Path

from ropeway.core.errors import (
    AdmissionTimeoutError,
    BackpressureError,
    ExecutionError,
    InvalidRequestError,
    RopewayError,
)
from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.errors import MissingSequenceIdError, UnknownSequenceError
from ropeway.tensor_models.request import Request, Response, SequenceId
from ropeway.tensor_models.scheduling.backlog import Backlog
from ropeway.tensor_models.scheduling.controls import Controls
from ropeway.tensor_models.scheduling.idleness import IdleTimers
from ropeway.tensor_models.scheduling.scheduler import Batch, EndReason, Scheduler, cancelled_error
from ropeway.tensor_models.scheduling.sequence import Sequence
from ropeway.tensor_models.scheduling.slots import Slots
from ropeway.tensor_models.scheduling.state import ImplicitState
from ropeway.tensor_models.scheduling.strategies import Direct, InOrder
from ropeway.tensor_models.tensors import Tensors

logger = logging.getLogger(__name__)

# Past either of these, resting sequences are parked before the idle limit, to free their memory.
MAX_RESTING = 16_384
_MAX_RESTING_BYTES = 1 << 30


class SequenceScheduler(Scheduler):
    def __init__(
        self,
        config: Message,
        instance_count: int,
        *,
        max_backlog: int,
        aging_s: float,
        initial_state_dir: Path,
    ) -> None:
        super().__init__(instance_count)
        batching = config.sequence_batching
        self._model_name: str = config.name
        self._iterative: bool = batching.iterative_sequence
        self._controls = Controls(config)
        self._state = ImplicitState(config, initial_state_dir)
        self._oldest: bool = batching.HasField("oldest")
        self._strategies = [
            InOrder(config, batching.oldest)
            if self._oldest
            else Direct(config, self._controls.padding)
            for _ in range(instance_count)
        ]
        slots_each = max(0, batching.oldest.max_candidate_sequences) or config.max_batch_size or 1
        self.slots = Slots(slots_each, instance_count)
        self.expired_count = 0
        self.backlog = Backlog(max_backlog, aging_s)
        self._ready: list[dict[int, Request]] = [{} for _ in range(instance_count)]
        self._live: dict[Sequence, None] = {}
        self._newest: dict[SequenceId, Sequence] = {}
        self._sequence_of: dict[Request, Sequence] = {}
        self._idle = IdleTimers(batching.max_sequence_idle_microseconds / 1e6)
        self._unblocked = deque[Sequence]()
        """Successors whose turn has come. `plan` places them, so a long chain cannot recurse."""
        self._generated_ids = count(1)
        self._parks = False

    @property
    def live_count(self) -> int:
        return len(self._live)

    @property
    def held_ids(self) -> set[SequenceId]:
        return self._idle.held_ids

    def answered_states(self) -> dict[SequenceId, Tensors]:
        """What each live sequence would go on from, if its open requests were to fail now."""
        states = {sequence.id: sequence.answered_state() for sequence in reversed(self._live)}
        return {id_: state for id_, state in states.items() if state is not None}

    def park_when_idle(self) -> None:
        """Only for a model whose state is all here, since its sequences will change slots."""
        self._parks = True
        state_bytes = sum(len(tensor[2]) for tensor in self._state.initial.values())
        self._idle.max_count = min(MAX_RESTING, _MAX_RESTING_BYTES // max(1, state_bytes))

    def park_at_once(self) -> None:
        """From now on, park each sequence as soon as it is idle."""
        self._parks, self._idle.max_count = True, 0

    def resume(self, sequence_id: SequenceId, state: Tensors, now: float) -> None:
        """Take back a parked sequence. No sequence of its id may be live."""
        sequence = Sequence(sequence_id, self._controls.identify(sequence_id), state=state)
        self._live[sequence] = None
        self._newest[sequence_id] = sequence
        self._advance(sequence, now)

    def submit(self, request: Request, now: float) -> None:
        self._check(request)
        sequence = self._newest.get(request.sequence_id)
        if sequence is None or not sequence.accepting:
            self._begin(request, sequence, now)
            return
        if request.start:
            logger.warning(
                "Sequence %r of model '%s' starts again before its END",
                sequence.id,
                self._model_name,
            )
        self._enqueue(sequence, request, now)
        if sequence.slot >= 0:
            if sequence.running is None and len(sequence.queue) == 1:
                self._advance(sequence, now)
        elif sequence in self.backlog:
            self.backlog.watch_timeout(sequence, request)
            if not self._parks:
                self._notify().backlogged.append(request)
        elif len(sequence.queue) == 1:  # It was resting.
            self._idle.stop(sequence)
            self._place(sequence, now)

    def cancel(self, request: Request, now: float) -> None:
        sequence = self._sequence_of.get(request)
        if sequence is None or sequence.running is not None:
            return
        if sequence in self.backlog or (sequence.slot >= 0 and sequence.queue[0] is request):
            self._end(sequence, now, cancelled_error(), "cancelled")

    def abandon(self, sequence_id: SequenceId, now: float) -> None:
        """Cancel a sequence whose END will never come, once its queued requests have run."""
        sequence = self._newest.get(sequence_id)
        if sequence is not None and sequence.accepting:
            sequence.accepting = False
            if sequence.running is None and not sequence.queue:
                self._advance(sequence, now)

    def hold(self, sequence_id: SequenceId) -> None:
        """Keep a sequence from expiring, while work for it goes on outside this scheduler."""
        self._idle.hold(sequence_id)
        if sequence := self._newest.get(sequence_id):
            self._idle.stop(sequence)

    def release(self, sequence_id: SequenceId, now: float) -> None:
        if self._idle.release(sequence_id):
            sequence = self._newest.get(sequence_id)
            if sequence and sequence.running is None and not sequence.queue:
                self._advance(sequence, now)

    def plan(self, now: float) -> list[Batch]:
        self._expire(now)
        while self._unblocked:
            self._place(self._unblocked.popleft(), now)
        batches = []
        for instance, ready in enumerate(self._ready):
            strategy = self._strategies[instance]
            if not ready or self._busy[instance] or self._down[instance]:
                strategy.gathering.reset()
            elif requests := strategy.choose(ready, now):
                self._start(instance, requests)
                batches.append(Batch(instance, requests))
        return batches

    def record(self, request: Request, response: Response) -> Response:
        if not self._state.initial:
            return response
        sequence = self._sequence_of.get(request)
        try:
            carried = self._state.carried_from(response.outputs or {})
            if carried and (sequence is None or sequence.running is not request):
                raise ExecutionError("a state output must be sent before `execute` returns")
        except ExecutionError as error:
            response = Response(error=error, final=response.final)
        if sequence and sequence.running is request and sequence.next_state is not None:
            sequence.next_state = None if response.error else sequence.next_state | carried
        return response

    def commit(self, batch: Batch, rescheduled: set[Request], now: float) -> None:
        self._busy[batch.instance] = False
        for request in batch.requests:
            if not request.rows:
                continue
            sequence = self._sequence_of[request]
            sequence.running = None
            if sequence.next_state is not None:
                sequence.state = sequence.next_state
            if request in rescheduled:
                request.start = False
                request.waiting_since_s = now
                sequence.queue.appendleft(request)
            else:
                del self._sequence_of[request]
                if request.end or self._iterative:
                    aborted = request.cancelled and self._iterative
                    self._end(sequence, now, reason="cancelled" if aborted else None)
                    continue
            self._advance(sequence, now)

    def next_deadline(self) -> float | None:
        deadline_s = min(self.backlog.next_timeout_s, self._idle.next_due_s)
        for strategy in self._strategies:
            if strategy.gathering.deadline is not None:
                deadline_s = min(deadline_s, strategy.gathering.deadline)
        return None if deadline_s == inf else deadline_s

    def instance_lost(self, instance: int, error: RopewayError, now: float) -> None:
        super().instance_lost(instance, error, now)
        if self._state.initial:
            return
        # Their state was in the process. To carry on without it would give wrong answers.
        for sequence in [s for s in self._live if s.instance == instance and s.has_run]:
            self._end(sequence, now, error)

    def fail_waiting(self, error: RopewayError, now: float, instance: int | None = None) -> None:
        for sequence in list(self._live):
            if sequence.running is None and instance in (None, sequence.instance):
                self._end(sequence, now, error)
        if instance is None:
            self._unblocked.clear()

    def _check(self, request: Request) -> None:
        if request.rows != 1:
            raise InvalidRequestError(
                f"inference request to model '{self._model_name}' must specify batch-size 1 due "
                "to requirements of sequence batcher",
                "inputs",
            )
        if self._iterative:
            request.end = False  # The model says when it is done.
            while not request.sequence_id:
                number = next(self._generated_ids)
                candidate = str(number) if self._controls.wants_string_ids else number
                if candidate not in self._newest:
                    request.sequence_id, request.start = candidate, True
        if not request.sequence_id:
            raise MissingSequenceIdError(self._model_name)

    def _begin(self, request: Request, predecessor: Sequence | None, now: float) -> None:
        id_control = self._controls.identify(request.sequence_id)
        if not request.start:
            raise UnknownSequenceError(request.sequence_id, self._model_name)
        sequence = Sequence(request.sequence_id, id_control)
        self._live[sequence] = None
        self._newest[sequence.id] = sequence
        self._enqueue(sequence, request, now)
        if predecessor is None:
            self._place(sequence, now)
            return
        predecessor.successor = sequence

    def _enqueue(self, sequence: Sequence, request: Request, now: float) -> None:
        request.waiting_since_s = now
        sequence.queue.append(request)
        sequence.accepting = not (request.end or self._iterative)
        self._sequence_of[request] = sequence

    def _place(self, sequence: Sequence, now: float) -> None:
        if any(request.cancelled for request in sequence.queue):
            self._end(sequence, now, cancelled_error(), "cancelled")
            return
        if self.slots.in_use < self.slots.count:
            self._seat(sequence, now)
            return
        # With parking it waits only for running requests, as in any queue, and not for an END.
        if not self._parks:
            self._notify().backlogged.extend(sequence.queue)
        if dropped := self.backlog.push(sequence, now, bounded=not self._parks):
            message = f"Exceeds maximum queue size: the backlog of '{self._model_name}' is full"
            self._end(dropped, now, BackpressureError(message))

    def _seat(self, sequence: Sequence, now: float) -> None:
        sequence.slot, sequence.instance = self.slots.take()
        self._advance(sequence, now)

    def _advance(self, sequence: Sequence, now: float) -> None:
        """Decide what becomes of a sequence with nothing running or ready: seated, or resting."""
        if not sequence.queue:
            if not sequence.accepting:
                self._end(sequence, now, reason="cancelled")
                return
            self._idle.start(sequence, now)
            if self._parks:
                self._vacate(sequence, now)
            return
        request = sequence.queue[0]
        if request.cancelled:
            self._end(sequence, now, cancelled_error(), "cancelled")
            return
        self._idle.stop(sequence)
        if request.start:
            sequence.state = self._state.initial
        if self._oldest:
            request.waiting_since_s = now
        flags = self._controls.flags[request.start, request.end]
        request.model_inputs = {**request.inputs, **flags, **sequence.id_control, **sequence.state}
        self._ready[sequence.instance][sequence.slot] = request

    def _start(self, instance: int, requests: list[Request]) -> None:
        self._busy[instance] = True
        ready = self._ready[instance]
        for request in requests:
            if request.rows:
                sequence = self._sequence_of[request]
                del ready[sequence.slot]
                sequence.running = sequence.queue.popleft()
                sequence.next_state = sequence.state
                sequence.has_run = True

    def _expire(self, now: float) -> None:
        if self.backlog.next_timeout_s <= now:
            message = "timeout of the corresponding sequence has been expired"
            for sequence in self.backlog.pop_timed_out(now):
                self._end(sequence, now, AdmissionTimeoutError(message))
        while idle := self._idle.pop_due(now):
            if self._parks:
                self._notify().parked.append((idle.id, idle.state))
            else:
                self.expired_count += 1
            self._end(idle, now, reason=None if self._parks else "expired")

    def _end(
        self,
        sequence: Sequence,
        now: float,
        error: RopewayError | None = None,
        reason: EndReason | None = None,
    ) -> None:
        """Forget a sequence that is not running, and fail its queued requests with `error`."""
        del self._live[sequence]
        if self._newest.get(sequence.id) is sequence:
            del self._newest[sequence.id]
        for request in sequence.queue:
            del self._sequence_of[request]
            self._notify().failed.append((request, error or cancelled_error()))
        if reason:
            self._notify().ended.append((max(0, sequence.instance), sequence.id, reason))
        if sequence in self.backlog:
            self.backlog.remove(sequence, now)
        self._idle.stop(sequence)
        self._vacate(sequence, now)
        if sequence.successor:
            self._unblocked.append(sequence.successor)

    def _vacate(self, sequence: Sequence, now: float) -> None:
        if sequence.slot >= 0:
            self._ready[sequence.instance].pop(sequence.slot, None)
            self.slots.give_back(sequence.slot, sequence.instance)
            sequence.slot = sequence.instance = -1
            if promoted := self.backlog.pop(now):
                self._seat(promoted, now)
