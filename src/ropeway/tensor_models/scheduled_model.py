"""Connects a scheduler to its instances, to the clock and to its clients.

This runs on the event loop that also reads the sockets, not on a worker thread. A tick here is a
few microseconds of bookkeeping and the model runs elsewhere, so a thread in between would only
add two hand-overs of the GIL to every request.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from math import inf
from time import monotonic

from ropeway.core.errors import EngineClosedError, ExecutionError, RopewayError
from ropeway.tensor_models.config.checks import wants_parking
from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.request import Request, Response, SequenceId
from ropeway.tensor_models.response_order import ResponseOrder
from ropeway.tensor_models.runtimes.instance import Answers, Instance
from ropeway.tensor_models.scheduling.scheduler import Batch, Notices, Scheduler
from ropeway.tensor_models.scheduling.sequence_scheduler import SequenceScheduler
from ropeway.tensor_models.shelf import Shelf
from ropeway.tensor_models.tensors import Tensors

_LONGEST_SLEEP_S = 3600.0


class ScheduledModel(Model):
    def __init__(
        self, config: Message, version: int, scheduler: Scheduler, instances: Sequence[Instance]
    ) -> None:
        super().__init__(config, version)
        self.sequences = scheduler if isinstance(scheduler, SequenceScheduler) else None
        self._scheduler = scheduler
        self._instances = instances
        self._iterative: bool = config.sequence_batching.iterative_sequence
        self._running: dict[int, tuple[Batch, float]] = {}
        self._answering: set[Request] = set()
        """Executed but not yet answered in full, so that their sequences are not idle."""
        self._failing: set[int] = set()
        ordered = config.sequence_batching.oldest if self.stateful else config.dynamic_batching
        self._preserves_order: bool = ordered.preserve_ordering and not self._iterative
        self._orders = defaultdict[int, ResponseOrder](ResponseOrder)
        self._loop = asyncio.get_running_loop()
        self._tick_is_due = False
        self._is_saving = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = inf
        for index, instance in enumerate(instances):
            instance.attach(self, index)

    @property
    def is_ready(self) -> bool:
        return not self.closed and len(self._failing) < len(self._instances)

    @property
    def has_live_sequences(self) -> bool:
        return self.sequences is not None and self.sequences.live_count > 0

    def sequence_counts(self) -> dict[str, int]:
        if not self.sequences:
            return {}
        return {
            "slots": self.sequences.slots.count,
            "slots_used": self.sequences.slots.in_use,
            "backlog": len(self.sequences.backlog),
            "open": self.sequences.live_count,
            "expired": self.sequences.expired_count,
        }

    def use_shelf(self, shelf: Shelf) -> None:
        super().use_shelf(shelf)
        if self.sequences and wants_parking(self.config):
            self.sequences.park_when_idle()

    def save_sequences(self) -> None:
        if self.sequences and self.shelf is not None:
            self._is_saving = True
            self.sequences.park_at_once()
            self._dispatch(monotonic())

    def hold_sequence(self, sequence_id: SequenceId) -> None:
        if self.sequences:
            self.sequences.hold(sequence_id)

    def release_sequence(self, sequence_id: SequenceId) -> None:
        if self.sequences:
            self.sequences.release(sequence_id, monotonic())
            self._tick_soon()

    async def close(self) -> None:
        self.closed = True
        if self._timer:
            self._timer.cancel()
        held_ids = self.sequences.held_ids if self.sequences else set()
        await asyncio.gather(*(instance.close() for instance in self._instances))
        if self._is_saving:
            self._save_busy_sequences(held_ids)
        error = EngineClosedError(f"model '{self.name}' was unloaded before the request ended")
        self._fail_open_requests(error)

    def on_answers(self, instance: int, answers: Answers) -> None:
        self._deliver(self._recorded(answers), monotonic())

    def on_executed(self, instance: int, answers: Answers, rescheduled: set[Request]) -> None:
        now = monotonic()
        answers = self._recorded(answers)
        if rescheduled:
            rescheduled = self._check_rescheduled(rescheduled, answers)
        batch = self._commit(instance, rescheduled, now)
        if self.sequences:
            answered = {request for request, response in answers if response.final} | rescheduled
            for request in batch.requests:
                if not request.finished and request not in answered:
                    self._answering.add(request)
                    self.sequences.hold(request.sequence_id)
        # The instance gets its next batch first, to work on while the answers go out.
        self._dispatch(now)
        self._deliver(answers, now)

    def on_lost(self, instance: int, unanswered: list[Request], error: RopewayError) -> None:
        now = monotonic()
        answers = self._recorded([(request, Response(error=error)) for request in unanswered])
        if instance in self._running:
            self._commit(instance, set(), now)
        self._scheduler.instance_lost(instance, error, now)
        self._deliver(answers, now)
        self._tick_soon()

    def on_restart(self, instance: int, error: RopewayError | None) -> None:
        if error is None:
            self._failing.discard(instance)
            self._scheduler.instance_restarted(instance)
        else:
            self._failing.add(instance)
            self._scheduler.fail_waiting(error, monotonic(), instance)
        self._tick_soon()

    def _accept(self, request: Request, now: float) -> None:
        self._scheduler.submit(request, now)
        if self.sequences and self.sequences.live_count == 1 and not request.start:
            self._dispatch(now)  # A lone sequence has no batch mates to wait a turn for.
        else:
            self._tick_soon()

    def _cancel(self, request: Request) -> None:
        self._scheduler.cancel(request, monotonic())
        self._tell_instances(request)
        self._tick_soon()

    def _abandon(self, sequence_id: SequenceId) -> None:
        if self.sequences:
            self.sequences.abandon(sequence_id, monotonic())
            self._tick_soon()

    def _resume(self, sequence_id: SequenceId, state: Tensors) -> None:
        if self.sequences:
            self.sequences.resume(sequence_id, state, monotonic())
            self._tick_soon()

    def _save_busy_sequences(self, held_ids: set[SequenceId]) -> None:
        """A held one is halfway through a request, and may be ahead of its last answer."""
        assert self.sequences
        assert self.shelf is not None
        held_ids = held_ids | self.sequences.held_ids
        self.shelf.lost_count += len(held_ids)
        for sequence_id, state in self.sequences.answered_states().items():
            if sequence_id not in held_ids:
                self._shelve(sequence_id, state, lambda: None)

    def _on_not_parked(self, sequence_id: SequenceId) -> None:
        if self.sequences and not self.closed:
            self.sequences.expired_count += 1
            self._instances[0].notice_sequence_end(sequence_id, "expired")

    def _tell_instances(self, request: Request) -> None:
        if request.started_s:
            for instance in self._instances:
                instance.notice_cancelled(request)

    def _tick_soon(self) -> None:
        # Not at once, so that requests read in the same turn of the loop share a batch.
        if not self._tick_is_due:
            self._tick_is_due = True
            self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        self._tick_is_due = False
        self._dispatch(monotonic())

    def _dispatch(self, now: float) -> None:
        if self.closed:
            return
        batches = self._scheduler.plan(now)
        if notices := self._scheduler.take_notices():
            for instance, sequence_id, reason in notices.ended:
                self._instances[instance].notice_sequence_end(sequence_id, reason)
            for sequence_id, state in notices.parked:
                self._shelve(sequence_id, state, partial(self._on_not_parked, sequence_id))
            # Later, so that a sequence's failures follow the answers that precede them.
            self._loop.call_soon(self._tell_clients, notices)
        for batch in batches:
            self._start(batch, now)
        deadline_s = self._scheduler.next_deadline()
        if deadline_s is not None and deadline_s < self._timer_s:
            self._set_timer(deadline_s, now)

    def _start(self, batch: Batch, now: float) -> None:
        self._running[batch.instance] = batch, now
        self._instances[batch.instance].execute(batch.requests)
        for request in batch.requests:
            request.started_s = request.started_s or now
            if self._preserves_order and request.rows:
                order = self._orders[batch.instance if self.stateful else 0]
                request.respond = order.enlist(request.respond)

    def _commit(self, instance: int, rescheduled: set[Request], now: float) -> Batch:
        batch, started_s = self._running.pop(instance)
        size = len(batch.requests) if self.stateful else sum(r.rows for r in batch.requests)
        self.statistics.executions[size].add(now - started_s)
        self._scheduler.commit(batch, rescheduled, now)
        return batch

    def _recorded(self, answers: Answers) -> Answers:
        record = self._scheduler.record
        return [(request, record(request, response)) for request, response in answers]

    def _check_rescheduled(self, rescheduled: set[Request], answers: Answers) -> set[Request]:
        if self._iterative:
            done = {request for request, response in answers if response.final}
            return {request for request in rescheduled - done if not request.finished}
        error = ExecutionError(
            "Request is released with TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, while the model is "
            "not configured to handle such a flag: set sequence_batching.iterative_sequence"
        )
        answers += self._recorded([(request, Response(error=error)) for request in rescheduled])
        return set()

    def _deliver(self, answers: Answers, now: float) -> None:
        for request, response in answers:
            self._respond(request, response, now)
            if response.final and request in self._answering:
                self._answering.remove(request)
                self.release_sequence(request.sequence_id)

    def _tell_clients(self, notices: Notices) -> None:
        for request in notices.backlogged:
            request.on_backlog()
        for request, error in notices.failed:
            self._respond(request, Response(error=error), monotonic())
            self._tell_instances(request)

    def _set_timer(self, deadline_s: float, now: float) -> None:
        # A timer that fires early costs one idle tick, so it is only ever moved earlier.
        if self._timer:
            self._timer.cancel()
        self._timer_s = deadline_s
        delay_s = min(deadline_s - now, _LONGEST_SLEEP_S)
        self._timer = self._loop.call_later(delay_s, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_s = None, inf
        self._dispatch(monotonic())
