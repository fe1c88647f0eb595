"""Where each request's time goes. The scheduler writes this, and decides nothing by it.

A request is in one phase at a time. With several choices it runs while any of them does, and
after a preemption it is in prefill again until its next token.

Writers hold the scheduler's lock. Readers take none: they copy a collection in one call, and may
see one request a token ahead of another. Nothing here refers to a request's text or tokens.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

from ropeway.core.priority import Priority, PriorityRequest
from ropeway.core.request import GenerationRequest
from ropeway.engine.telemetry.histogram import Histogram

ENDED_TRACES_KEPT = 512
PHASE_CHANGES_KEPT = 128


class Phase(StrEnum):
    WAITING = "waiting"
    PREFILL = "prefill"
    DECODE = "decode"
    PREEMPTED = "preempted"


class _Load(NamedTuple):
    """Running totals, whose growth during a phase says what shared it at no cost per tick."""

    at_s: float = 0.0
    any_prefill_s: float = 0.0
    several_prefills_s: float = 0.0
    batch_full_s: float = 0.0
    batch_request_s: float = 0.0


@dataclass(slots=True, eq=False)
class Trace:
    """One request's history. Times are on the scheduler's clock."""

    number: int
    request_id: str
    caller: str | None
    priority: Priority
    prompt_tokens: int
    arrived_s: float
    queued_on_arrival: int
    """How many other requests were waiting when it came."""
    changes: list[tuple[float, Phase]]
    """When each of its latest phases began."""
    load_at_change: _Load
    spent_s: dict[Phase, float] = field(default_factory=lambda: dict.fromkeys(Phase, 0.0))
    """In each phase, up to the last change."""
    cached_tokens: int = 0
    completion_tokens: int = 0
    preemptions: int = 0
    first_token_s: float | None = None
    longest_gap_s: float = 0.0
    prefill_shared_s: float = 0.0
    decode_shared_s: float = 0.0
    """How much of each phase passed while another request was in prefill."""
    batch_full_s: float = 0.0
    """How much of its time in the queue passed while the batch had no place free."""
    batch_request_s: float = 0.0
    """The number of requests running, summed over the time that it ran."""
    outcome: str | None = None
    ended_s: float | None = None
    end_number: int = 0
    phase: Phase = Phase.WAITING
    running_choices: int = 0
    last_token_s: dict[int, float] = field(default_factory=dict)
    """By each choice's arrival number."""

    @property
    def mean_batch(self) -> float | None:
        ran_s = self.spent_s[Phase.PREFILL] + self.spent_s[Phase.DECODE]
        return self.batch_request_s / ran_s if ran_s else None

    def add_phase(self, load: _Load, now: float) -> None:
        """Adds the phase that it is in to its totals."""
        before = self.load_at_change
        self.spent_s[self.phase] += now - self.changes[-1][0]
        if self.phase in (Phase.PREFILL, Phase.DECODE):
            self.batch_request_s += load.batch_request_s - before.batch_request_s
        else:
            self.batch_full_s += load.batch_full_s - before.batch_full_s
        if self.phase is Phase.PREFILL:
            self.prefill_shared_s += load.several_prefills_s - before.several_prefills_s
        elif self.phase is Phase.DECODE:
            self.decode_shared_s += load.any_prefill_s - before.any_prefill_s


class Activity:
    """The traces of open and recent requests, and the histograms of their latencies."""

    def __init__(self, max_in_flight: int = 1) -> None:
        self.open_traces: dict[Hashable, Trace] = {}
        """By channel, in order of arrival."""
        self.ended_traces = deque[Trace](maxlen=ENDED_TRACES_KEPT)
        self.queued_by_priority = dict.fromkeys(Priority, 0)
        self.queue_wait = {priority: Histogram() for priority in Priority}
        self.first_token = {priority: Histogram() for priority in Priority}
        self.token_gap = Histogram()
        self._subscribers: list[Callable[[Trace], object]] = []
        self._arrival_count = self._end_count = 0
        self._phase_counts = dict.fromkeys(Phase, 0)
        self._free_places = max_in_flight
        self._load = _Load()

    @contextmanager
    def subscribed(self, on_end: Callable[[Trace], object]) -> Iterator[None]:
        """Have each trace that ends passed to `on_end`, which runs locked and must not block."""
        self._subscribers = [*self._subscribers, on_end]  # replaced, as a writer may be reading it
        try:
            yield
        finally:
            self._subscribers = [each for each in self._subscribers if each is not on_end]

    def so_far(self, trace: Trace, now: float) -> Trace:
        """For a reader: a copy whose totals include the phase that is under way."""
        copy = replace(trace, changes=trace.changes.copy(), spent_s=trace.spent_s.copy())
        if copy.ended_s is None:
            copy.add_phase(self._load_at(now), max(now, copy.changes[-1][0]))
        return copy

    def arrived(self, entry: PriorityRequest[Any], now: float) -> None:
        work = entry.work
        trace = self._new_trace(work.request_id, work.request, work.prompt_length, now)
        self.open_traces[entry.channel] = trace
        self._count(trace, +1)

    def turned_away(self, request_id: str, request: GenerationRequest, now: float) -> None:
        """By a full queue, before its prompt was tokenized."""
        trace = self._new_trace(request_id, request, 0, now)
        self._keep_ended(trace, "rejected", now)

    def admitted(self, entry: PriorityRequest[Any], now: float) -> None:
        trace = self.open_traces[entry.channel]
        self._take_places(trace, +1, now)
        if trace.phase is Phase.WAITING:
            self.queue_wait[trace.priority].observe(now - trace.arrived_s)
            trace.cached_tokens = entry.work.cached_tokens
        if trace.running_choices == 1:
            self._change(trace, Phase.PREFILL, now)

    def emitted(self, entry: PriorityRequest[Any], token_count: int, now: float) -> None:
        """Runs for every token."""
        if not token_count:
            return
        trace = self.open_traces[entry.channel]
        trace.completion_tokens += token_count
        if (last_s := trace.last_token_s.get(entry.arrival)) is not None:
            self.token_gap.observe(gap_s := now - last_s)
            if gap_s > trace.longest_gap_s:
                trace.longest_gap_s = gap_s
        elif trace.first_token_s is None:
            trace.first_token_s = now
            trace.cached_tokens = entry.work.cached_tokens
            self.first_token[trace.priority].observe(now - trace.arrived_s)
        trace.last_token_s[entry.arrival] = now
        if trace.phase is not Phase.DECODE:
            self._change(trace, Phase.DECODE, now)

    def preempted(self, entry: PriorityRequest[Any], now: float) -> None:
        self.open_traces[entry.channel].preemptions += 1
        self.choice_stopped(entry, now)

    def choice_stopped(self, entry: PriorityRequest[Any], now: float) -> None:
        """It has left the batch, and its request is still open."""
        trace = self.open_traces[entry.channel]
        self._take_places(trace, -1, now)
        if not trace.running_choices:
            self._change(trace, Phase.PREEMPTED, now)

    def ended(self, entry: PriorityRequest[Any], outcome: str, now: float) -> None:
        trace = self.open_traces[entry.channel]
        self._close_phase(trace, now)
        self._take_places(trace, -trace.running_choices, now)
        trace.last_token_s.clear()
        self._keep_ended(trace, outcome, now)  # first, so that a reader finds it in one or in both
        del self.open_traces[entry.channel]

    def _new_trace(
        self, request_id: str, request: GenerationRequest, prompt_tokens: int, now: float
    ) -> Trace:
        self._arrival_count += 1
        return Trace(
            self._arrival_count,
            request_id,
            request.caller,
            request.priority,
            prompt_tokens,
            arrived_s=now,
            queued_on_arrival=sum(self.queued_by_priority.values()),
            changes=[(now, Phase.WAITING)],
            load_at_change=self._advance(now),
        )

    def _keep_ended(self, trace: Trace, outcome: str, now: float) -> None:
        self._end_count += 1
        trace.outcome, trace.ended_s, trace.end_number = outcome, now, self._end_count
        self.ended_traces.append(trace)
        for on_end in self._subscribers:
            on_end(trace)

    def _change(self, trace: Trace, phase: Phase, now: float) -> None:
        self._close_phase(trace, now)
        trace.phase = phase
        trace.load_at_change = self._load
        trace.changes.append((now, phase))
        del trace.changes[:-PHASE_CHANGES_KEPT]
        self._count(trace, +1)

    def _close_phase(self, trace: Trace, now: float) -> None:
        trace.add_phase(self._advance(now), now)
        self._count(trace, -1)

    def _take_places(self, trace: Trace, count: int, now: float) -> None:
        self._advance(now)
        trace.running_choices += count
        self._free_places -= count

    def _advance(self, now: float) -> _Load:
        """Call it before any change to the counts."""
        self._load = self._load_at(now)
        return self._load

    def _load_at(self, now: float) -> _Load:
        load, prefills = self._load, self._phase_counts[Phase.PREFILL]
        if (elapsed_s := now - load.at_s) <= 0:
            return load
        return _Load(
            now,
            load.any_prefill_s + elapsed_s * (prefills > 0),
            load.several_prefills_s + elapsed_s * (prefills > 1),
            load.batch_full_s + elapsed_s * (self._free_places <= 0),
            load.batch_request_s + elapsed_s * (prefills + self._phase_counts[Phase.DECODE]),
        )

    def _count(self, trace: Trace, change: int) -> None:
        self._phase_counts[trace.phase] += change
        if trace.phase in (Phase.WAITING, Phase.PREEMPTED):
            self.queued_by_priority[trace.priority] += change
