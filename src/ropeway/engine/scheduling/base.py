"""What the schedulers share: queueing, timeouts, coalescing, and how a request ends."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

from ropeway.core.channel import Channel, Outbox
from ropeway.core.errors import AdmissionTimeoutError, BackpressureError, RopewayError
from ropeway.core.request import GenerationRequest
from ropeway.core.request_queue import EntryT, RequestQueue
from ropeway.core.results import GenerationResult, TokenChunk
from ropeway.engine.output import BaseOutputProcessor
from ropeway.engine.settings import EngineSettings
from ropeway.engine.telemetry.activity import Activity
from ropeway.engine.telemetry.stats import EngineStats, outcome_of

OutputT = TypeVar("OutputT", bound=BaseOutputProcessor)
GenerationChannel = Channel[TokenChunk, GenerationResult]


class TurnedAwayError(BackpressureError):
    """A refusal by a full queue. With no handle, it carries the id that it was counted under."""

    def __init__(self, message: str, request_id: str) -> None:
        super().__init__(message)
        self.request_id = request_id


class BaseScheduler(ABC, Generic[EntryT, OutputT]):
    """The waiting queue and the running set. An open request has an entry per unfinished choice.

    It arrives as one entry, and leaves through `_end` alone. Before it arrives it may be held back,
    behind an earlier request of its sequence.
    """

    def __init__(self, settings: EngineSettings, max_running: int) -> None:
        self.outbox = Outbox()
        self.stats = EngineStats()
        self.activity = Activity(max_running)
        self._running_counts = Counter[str | None]()
        self.queue = RequestQueue[EntryT](
            settings.max_queue_size,
            aging_s=settings.priority_aging_ms / 1000,
            timeout_s=settings.admission_timeout_ms / 1000,
            running_counts=self._running_counts,
        )
        self.running: dict[int, EntryT] = {}
        """By arrival number."""
        self.active_decode_count = 0
        self._settings = settings
        self._open: dict[GenerationChannel, list[EntryT]] = {}
        self._held_back: dict[GenerationChannel, str | None] = {}
        self._held_back_counts = Counter[str | None]()
        self._burst_size = min(settings.max_in_flight, settings.max_queue_size)
        self._burst_due_s: float | None = None
        """When the requests that have ended an idle time start at the latest."""
        self._is_idle = True

    @property
    def channels(self) -> list[GenerationChannel]:
        """Of every request that has not ended."""
        return [*self._open, *self._held_back]

    def hold_back(self, caller: str | None, channel: GenerationChannel, now: float) -> None:
        """Answer for a request that will be added later. Each caller has a bound of its own."""
        if self._held_back_counts[caller] >= self._settings.max_queue_size:
            self.fail(channel, self._backpressure(), now)
        elif not channel.ended:
            self._held_back[channel] = caller
            self._held_back_counts[caller] += 1

    def add(self, output: OutputT, channel: GenerationChannel, now: float, *, exempt: bool) -> None:
        if channel.ended:  # aborted by its `on_created`
            return
        self._stop_holding_back(channel)
        entry = self._new_entry(output, channel)
        self._open[channel] = [entry]
        self.activity.arrived(entry, now)
        if dropped := self.queue.push(entry, now, exempt=exempt, caller=output.request.caller):
            self._end(dropped, self._backpressure(), now)

    def require_room(self, request_id: str, request: GenerationRequest, now: float) -> None:
        """Count and raise the error that `add` would end a request in, before it is prepared."""
        if self.queue.would_drop(request.priority, now, request.caller):
            self.stats.requests_by_outcome["rejected"] += 1
            self.activity.turned_away(request_id, request, now)
            raise TurnedAwayError(str(self._backpressure()), request_id)

    def fail(self, channel: GenerationChannel, error: RopewayError, now: float) -> None:
        """End a request, wherever it is, unless it has ended."""
        if entries := self._open.get(channel):
            self._end(entries[0], error, now)
        elif not channel.ended:
            self._stop_holding_back(channel)
            self.stats.requests_by_outcome[outcome_of(error)] += 1
            channel.end(error)

    def fail_all(self, make_error: Callable[[], RopewayError], now: float) -> None:
        for channel in self.channels:
            self.fail(channel, make_error(), now)

    def next_deadline(self) -> float | None:
        deadlines = (self.queue.next_expiry(), self._burst_due_s)
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    @abstractmethod
    def _new_entry(self, output: OutputT, channel: GenerationChannel) -> EntryT: ...

    def _backpressure(self) -> BackpressureError:
        return BackpressureError(f"The queue is full ({self._settings.max_queue_size} waiting).")

    def _stop_holding_back(self, channel: GenerationChannel) -> None:
        if channel in self._held_back:
            _count_down(self._held_back_counts, self._held_back.pop(channel))

    def _stop_running(self, entry: EntryT) -> None:
        del self.running[entry.arrival]
        _count_down(self._running_counts, entry.work.request.caller)

    def _requeue(self, entry: EntryT, now: float) -> None:
        self._stop_running(entry)
        self.queue.requeue([entry], now, entry.work.request.caller)
        self.stats.preemptions += 1
        self.activity.preempted(entry, now)

    def _may_admit(self, now: float) -> bool:
        """Expire those who have waited too long, and say whether the rest may start."""
        if not self.queue:
            return False
        timeout_ms = self._settings.admission_timeout_ms
        for entry in self.queue.pop_expired(now):
            message = f"The request found no room to run within {timeout_ms:g} ms."
            self._end(entry, AdmissionTimeoutError(message), now)
        if self._is_idle and self.queue:
            if self._burst_due_s is None:
                self._burst_due_s = now + self._settings.admit_coalesce_ms / 1000
            if len(self.queue) >= self._burst_size or now >= self._burst_due_s:
                self._is_idle, self._burst_due_s = False, None
        return not self._is_idle

    def _start_running(self, entry: EntryT, now: float) -> None:
        self.stats.queue_wait_ms += (now - entry.queued_at_s) * 1000
        self.queue.remove(entry, now)
        self.running[entry.arrival] = entry
        self._running_counts[entry.work.request.caller] += 1
        if not entry.channel.admitted:
            self.stats.prompt_tokens += entry.work.prompt_length
            entry.channel.admit()
        self.activity.admitted(entry, now)

    def _emit(self, entry: EntryT, chunk: TokenChunk, now: float) -> None:
        entry.channel.put(chunk)
        self.activity.emitted(entry, len(chunk.token_ids) or bool(chunk.text), now)
        if not chunk.finish_reason:
            return
        entries = self._open[entry.channel]
        if len(entries) == 1:
            self._end(entry, entry.work.result(), now)
        else:
            entries.remove(entry)
            self.activity.choice_stopped(entry, now)
            self._stop_running(entry)

    def _end(self, entry: EntryT, outcome: GenerationResult | RopewayError, now: float) -> None:
        entries = self._open.pop(entry.channel)
        entry.channel.end(outcome)
        self.stats.requests_by_outcome[outcome_of(outcome)] += 1
        self.activity.ended(entry, outcome_of(outcome), now)
        for each in entries:
            if each in self.queue:
                self.queue.remove(each, now)
            elif each.arrival in self.running:
                self._stop_running(each)
        if not self._open:
            self._is_idle, self._burst_due_s = True, None


def _count_down(counts: Counter[str | None], caller: str | None) -> None:
    counts[caller] -= 1
    if not counts[caller]:
        del counts[caller]
