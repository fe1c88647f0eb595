"""Connects a scheduler to its instances, to the clock and to its clients.

This runs on the event loop that also reads the sockets, not on a worker thread. A tick here is a
few microseconds of bookkeeping and the model runs elsewhere, so a thread in between would only
add two hand-overs of the GIL to every request.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from time import monotonic

from ropeway.core.errors import EngineClosedError, ExecutionError, RopewayError
from ropeway.core.sequence import Sequence, SequenceId, SequenceTable
from ropeway.tensor_models.config.checks import wants_parking
from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.local_model import LocalModel
from ropeway.tensor_models.persistence.store import SequenceStore
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.runtimes.instance import Answers, Execution, MakeInstance, Span
from ropeway.tensor_models.runtimes.warm_up import SampleRun, sample_runs
from ropeway.tensor_models.scheduling.response_order import ResponseOrder
from ropeway.tensor_models.scheduling.scheduler import Batch, Notices, Scheduler
from ropeway.tensor_models.scheduling.sequence_scheduler import SequenceScheduler


class ScheduledModel(LocalModel):
    def __init__(
        self,
        config: Message,
        version: int,
        scheduler: Scheduler,
        makers: Iterable[MakeInstance],
        store: SequenceStore | None = None,
    ) -> None:
        if isinstance(scheduler, SequenceScheduler):
            super().__init__(config, version, scheduler.sequences, store)
            if store is not None and wants_parking(config):
                scheduler.park_when_idle()
        else:
            super().__init__(config, version, SequenceTable(config.name, 0, Sequence), None)
        self._scheduler = scheduler
        self._iterative: bool = config.sequence_batching.iterative_sequence
        self._running: dict[int, tuple[Batch, float]] = {}
        self._answering: set[Request] = set()
        """Executed but not yet answered in full, so that their sequences are not idle."""
        self._failing: set[int] = set()
        ordered = config.sequence_batching.oldest if self.stateful else config.dynamic_batching
        self._preserves_order: bool = ordered.preserve_ordering and not self._iterative
        self._orders = defaultdict[int, ResponseOrder](ResponseOrder)
        self._samples: dict[int, SampleRun] = {}
        """Of the instances that are warming up."""
        self._instances = [make(self, index) for index, make in enumerate(makers)]

    async def start(self, folder: Path) -> None:
        """Start each instance and warm it up. If any fails, close them all."""
        starts = (self._start_instance(index, folder) for index in range(len(self._instances)))
        for outcome in await asyncio.gather(*starts, return_exceptions=True):
            if isinstance(outcome, BaseException):
                await self.close()
                raise outcome

    @property
    def is_ready(self) -> bool:
        return not self.closed and len(self._failing) < len(self._instances)

    @property
    def has_live_sequences(self) -> bool:
        return bool(self._sequences.live)

    def sequence_counts(self) -> dict[str, int]:
        if not isinstance(self._scheduler, SequenceScheduler):
            return {}
        return super().sequence_counts() | {
            "slots": self._scheduler.slots.count,
            "slots_used": self._scheduler.slots.in_use,
            "backlog": len(self._scheduler.backlog),
            "open": len(self._sequences.live),
            "expired": self._sequences.expired_count,
        }

    async def close(self) -> None:
        self._stop_ticking()
        held_ids = set(self._sequences.holds)
        await asyncio.gather(*(instance.close() for instance in self._instances))
        self._save_busy_sequences(held_ids | self._sequences.holds.keys())
        error = EngineClosedError(f"model '{self.name}' was unloaded before the request ended")
        self._fail_open_requests(error)

    def on_answers(self, instance: int, answers: Answers) -> None:
        if sample := self._samples.get(instance):
            sample.on_answers(answers)
        else:
            self._deliver(self._recorded(answers), monotonic())

    def on_executed(self, instance: int, execution: Execution) -> None:
        if sample := self._samples.get(instance):
            sample.on_executed(execution)
            return
        now = monotonic()
        answers, rescheduled = self._recorded(execution.answers), execution.rescheduled
        if rescheduled:
            rescheduled = self._check_rescheduled(rescheduled, answers)
        batch, started_s = self._running.pop(instance)
        if execution.span:
            self._count(batch, started_s, execution.span, now)
        self._scheduler.commit(batch, rescheduled, now)
        if self.stateful:
            answered = {request for request, response in answers if response.final} | rescheduled
            for request in batch.requests:
                if not request.finished and request not in answered:
                    self._answering.add(request)
                    self._sequences.hold(request.sequence_id)
        # The instance gets its next batch first, to work on while the answers go out.
        self._dispatch(now)
        self._deliver(answers, now)

    def on_lost(self, instance: int, unanswered: list[Request], error: RopewayError) -> None:
        if sample := self._samples.get(instance):
            sample.end(error)
            return
        now = monotonic()
        answers = self._recorded([(request, Response(error=error)) for request in unanswered])
        if instance in self._running:
            self._scheduler.commit(self._running.pop(instance)[0], set(), now)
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

    async def _start_instance(self, instance: int, folder: Path) -> None:
        """Samples go straight to the instance, so they take no slot and count in no statistics."""
        await self._instances[instance].start()
        for sample in sample_runs(self.config, folder):
            self._samples[instance] = sample
            self._instances[instance].execute(sample.batch)
            await sample.outcome
            del self._samples[instance]  # One that fails stays, for the rest of its news.

    def _accept(self, request: Request, now: float) -> None:
        self._scheduler.submit(request, now)
        if len(self._sequences.live) == 1 and not request.start:
            self._dispatch(now)  # A lone sequence has no batch mates to wait a turn for.
        else:
            self._tick_soon()

    def _cancel(self, request: Request) -> None:
        self._scheduler.cancel(request, monotonic())
        self._tell_instances(request)
        self._tick_soon()

    def _on_not_parked(self, sequence_id: SequenceId) -> None:
        if not self.closed:
            self._sequences.expired_count += 1
            self._instances[0].notice_sequence_end(sequence_id, "expired")

    def _tell_instances(self, request: Request) -> None:
        if request.started_s:
            for instance in self._instances:
                instance.notice_cancelled(request)

    def _dispatch(self, now: float) -> None:
        if self.closed:
            return
        batches = self._scheduler.plan(now)
        if notices := self._scheduler.take_notices():
            for instance, sequence_id, reason in notices.ended:
                self._instances[instance].notice_sequence_end(sequence_id, reason)
            for sequence_id, state in notices.parked:
                self._save(sequence_id, state, partial(self._on_not_parked, sequence_id))
            # Later, so that a sequence's failures follow the answers that precede them.
            self._loop.call_soon(self._tell_clients, notices)
        for batch in batches:
            self._start(batch, now)
        self._tick_at(self._scheduler.next_deadline(), now)

    def _start(self, batch: Batch, now: float) -> None:
        self._running[batch.instance] = batch, now
        self._instances[batch.instance].execute(batch.requests)
        for request in batch.requests:
            request.started_s = request.started_s or now
            if self._preserves_order and request.rows:
                order = self._orders[batch.instance if self.stateful else 0]
                request.respond = order.enlist(request.respond)

    def _count(self, batch: Batch, started_s: float, span: Span, now: float) -> None:
        phases = span[1] - span[0], span[0] - started_s, now - span[1]
        size = len(batch.requests) if self.stateful else sum(r.rows for r in batch.requests)
        self.statistics.executions[size].add(*phases)
        if not self._iterative:
            for request in batch.requests:
                request.phases = phases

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
        if not self._preserves_order:  # Or its stream would let later responses pass.
            for request in notices.backlogged:
                request.on_backlog()
        for request, error in notices.failed:
            self._respond(request, Response(error=error), monotonic())
            self._tell_instances(request)
