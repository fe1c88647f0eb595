"""The sequence batcher: which slot each sequence has, and which of their requests run next.

A live sequence is in exactly one place: behind an older sequence of the same id, in the backlog,
or in a slot. In a slot it is running a request, has one ready, or is idle. `_advance` moves it
among those three, and `_end` is the only way out, so a slot is freed once.

Where sequences are parked there is a fourth place: an idle one rests without a slot. At the idle
limit its state is handed to the caller, who resumes it through `sequences`.
"""

import logging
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
from ropeway.core.sequence import SequenceId, SequenceTable
from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.errors import MissingSequenceIdError, cancelled_error
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.scheduling.backlog import Backlog
from ropeway.tensor_models.scheduling.controls import Controls
from ropeway.tensor_models.scheduling.scheduler import Batch, EndReason, Scheduler
from ropeway.tensor_models.scheduling.slots import Slots, SlotSequence
from ropeway.tensor_models.scheduling.state import ImplicitState
from ropeway.tensor_models.scheduling.strategies import Direct, InOrder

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
        self.backlog = Backlog(max_backlog, aging_s)
        self._ready: list[dict[int, Request]] = [{} for _ in range(instance_count)]
        max_idle_s = batching.max_sequence_idle_microseconds / 1e6
        self.sequences = SequenceTable(config.name, max_idle_s, self._new_sequence)
        self._sequence_of: dict[Request, SlotSequence] = {}
        self._generated_ids = count(1)

    def park_when_idle(self) -> None:
        """Only for a model whose state is all here, since its sequences will change slots."""
        state_bytes = sum(len(tensor[2]) for tensor in self._state.initial.values())
        self.sequences.park_idle(min(MAX_RESTING, _MAX_RESTING_BYTES // max(1, state_bytes)))

    def submit(self, request: Request, now: float) -> None:
        self._check(request)
        if request.start and self.sequences.is_accepting(request.sequence_id):
            logger.warning(
                "Sequence %r of model '%s' starts again before its END",
                request.sequence_id,
                self._model_name,
            )
        sequence = self._sequence_of[request] = self.sequences.enqueue(request)
        request.waiting_since_s = now
        if self._iterative:
            sequence.accepting = False
        if sequence.slot >= 0:
            if sequence.running is None and len(sequence.queue) == 1:
                self._advance(sequence, now)
        elif sequence in self.backlog:
            self.backlog.watch_timeout(sequence, request)
            if not self.sequences.parks:
                self._notify().backlogged.append(request)
        elif not sequence.is_blocked:  # It is new, or was resting.
            self._place(sequence, now)

    def cancel(self, request: Request, now: float) -> None:
        sequence = self._sequence_of.get(request)
        if sequence is None or sequence.running is not None:
            return
        if sequence in self.backlog or (sequence.slot >= 0 and sequence.queue[0] is request):
            self._end(sequence, now, cancelled_error(), "cancelled")

    def plan(self, now: float) -> list[Batch]:
        self._expire(now)
        for sequence in self.sequences.pop_unblocked():
            self._place(sequence, now)
        batches = []
        for instance, ready in enumerate(self._ready):
            strategy = self._strategies[instance]
            if not ready or self._busy[instance] or self._down[instance]:
                strategy.deadline_s = inf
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

    def next_deadline(self) -> float:
        gathered_s = (strategy.deadline_s for strategy in self._strategies)
        return min(self.backlog.next_timeout_s, self.sequences.next_due_s, *gathered_s)

    def instance_lost(self, instance: int, error: RopewayError, now: float) -> None:
        super().instance_lost(instance, error, now)
        if self._state.initial:
            return
        # Their state was in the process. To carry on without it would give wrong answers.
        for sequence in [s for s in self.sequences.live if s.instance == instance and s.has_run]:
            self._end(sequence, now, error)

    def fail_waiting(self, error: RopewayError, now: float, instance: int) -> None:
        for sequence in list(self.sequences.live):
            if sequence.running is None and sequence.instance == instance:
                self._end(sequence, now, error)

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
                if candidate not in self.sequences.newest:
                    request.sequence_id, request.start = candidate, True
        if not request.sequence_id:
            raise MissingSequenceIdError(self._model_name)

    def _new_sequence(self, sequence_id: SequenceId) -> SlotSequence:
        return SlotSequence(sequence_id, id_control=self._controls.identify(sequence_id))

    def _place(self, sequence: SlotSequence, now: float) -> None:
        if any(request.cancelled for request in sequence.queue):
            self._end(sequence, now, cancelled_error(), "cancelled")
            return
        if self.slots.in_use < self.slots.count:
            self._give_slot(sequence, now)
            return
        # With parking it waits only for running requests, as in any queue, and not for an END.
        if not self.sequences.parks:
            self._notify().backlogged.extend(sequence.queue)
        if dropped := self.backlog.push(sequence, now, bounded=not self.sequences.parks):
            message = f"Exceeds maximum queue size: the backlog of '{self._model_name}' is full"
            self._end(dropped, now, BackpressureError(message))

    def _give_slot(self, sequence: SlotSequence, now: float) -> None:
        sequence.slot, sequence.instance = self.slots.take()
        self._advance(sequence, now)

    def _advance(self, sequence: SlotSequence, now: float) -> None:
        """Decide what becomes of a sequence with nothing running or ready."""
        if not sequence.queue:
            if not sequence.accepting:
                self._end(sequence, now, reason="cancelled")
                return
            self.sequences.rest(sequence, now)
            if self.sequences.parks:
                self._vacate(sequence, now)
            return
        request = sequence.queue[0]
        if request.cancelled:
            self._end(sequence, now, cancelled_error(), "cancelled")
            return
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
        for idle, outcome in self.sequences.pop_idle(now):
            if outcome == "parked":
                self._notify().parked.append((idle.id, idle.state))
            self._end(idle, now, reason=None if outcome == "parked" else outcome)

    def _end(
        self,
        sequence: SlotSequence,
        now: float,
        error: RopewayError | None = None,
        reason: EndReason | None = None,
    ) -> None:
        """Forget a sequence that is not running, and fail its queued requests with `error`."""
        if error:
            sequence.end_cause = f"It was ended by an error: {error}"
        self.sequences.remove(sequence)
        for request in sequence.queue:
            del self._sequence_of[request]
            self._notify().failed.append((request, error or cancelled_error()))
        if reason:
            self._notify().ended.append((max(0, sequence.instance), sequence.id, reason))
        if sequence in self.backlog:
            self.backlog.remove(sequence, now)
        self._vacate(sequence, now)

    def _vacate(self, sequence: SlotSequence, now: float) -> None:
        if sequence.slot >= 0:
            self._ready[sequence.instance].pop(sequence.slot, None)
            self.slots.give_back(sequence.slot, sequence.instance)
            sequence.slot = sequence.instance = -1
            if promoted := self.backlog.pop(now):
                self._give_slot(promoted, now)
