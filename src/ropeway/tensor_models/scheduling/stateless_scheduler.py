"""Models without sequences: one request at a time, or `dynamic_batching`."""

from itertools import chain
from math import inf

from ropeway.core.errors import AdmissionTimeoutError, BackpressureError, RopewayError
from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.errors import cancelled_error
from ropeway.tensor_models.request import Request
from ropeway.tensor_models.scheduling.scheduler import Batch, Scheduler
from ropeway.tensor_models.scheduling.strategies import InOrder


class StatelessScheduler(Scheduler):
    """The dynamic batcher: one queue for all instances, with Triton's priority levels."""

    def __init__(self, config: Message, instance_count: int) -> None:
        super().__init__(instance_count)
        batcher = config.dynamic_batching
        batches = config.HasField("dynamic_batching") and config.max_batch_size > 0
        self._strategy = InOrder(config, batcher) if batches else None
        self._level_count: int = batcher.priority_levels
        self._default_level: int = batcher.default_priority_level
        policy = batcher.default_queue_policy
        self._max_size: float = policy.max_queue_size or inf
        self._default_timeout_us: float = policy.default_timeout_microseconds or inf
        self._allow_timeout_override: bool = policy.allow_timeout_override
        # For each level in use, its requests in order of arrival and when they time out.
        self._levels: dict[int, dict[Request, float]] = {}
        self._next_timeout_s = inf

    def submit(self, request: Request, now: float) -> None:
        if sum(map(len, self._levels.values())) >= self._max_size:
            raise BackpressureError("Exceeds maximum queue size")
        timeout_us = self._default_timeout_us
        if self._allow_timeout_override and request.timeout_us:
            timeout_us = min(timeout_us, request.timeout_us)
        deadline_s = now + timeout_us / 1e6
        request.model_inputs = request.inputs
        request.waiting_since_s = now
        self._levels.setdefault(self._level_of(request), {})[request] = deadline_s
        self._next_timeout_s = min(self._next_timeout_s, deadline_s)

    def cancel(self, request: Request, now: float) -> None:
        if request in self._levels.get(self._level_of(request), ()):
            self._fail(request, cancelled_error())

    def plan(self, now: float) -> list[Batch]:
        if self._next_timeout_s <= now:
            self._expire(now)
        if self._strategy:
            self._strategy.deadline_s = inf
        batches = []
        for instance, busy in enumerate(self._busy):
            if busy or self._down[instance] or not self._levels:
                continue
            queue = chain.from_iterable(self._levels[level] for level in sorted(self._levels))
            requests = self._strategy.choose_from(queue, now) if self._strategy else [next(queue)]
            if not requests:
                break
            for request in requests:
                self._remove(request)
            self._busy[instance] = True
            batches.append(Batch(instance, requests))
        return batches

    def commit(self, batch: Batch, rescheduled: set[Request], now: float) -> None:
        self._busy[batch.instance] = False

    def next_deadline(self) -> float:
        return min(self._next_timeout_s, self._strategy.deadline_s if self._strategy else inf)

    def fail_waiting(self, error: RopewayError, now: float, instance: int) -> None:
        if all(self._down):
            for request in self._deadlines_s():
                self._fail(request, error)

    def _level_of(self, request: Request) -> int:
        in_range = 1 <= request.priority <= self._level_count
        return request.priority if in_range else self._default_level

    def _deadlines_s(self) -> dict[Request, float]:
        return {request: due for level in self._levels.values() for request, due in level.items()}

    def _expire(self, now: float) -> None:
        for request, deadline_s in self._deadlines_s().items():
            if deadline_s <= now:
                self._fail(request, AdmissionTimeoutError("Request timeout expired"))
        self._next_timeout_s = min(self._deadlines_s().values(), default=inf)

    def _fail(self, request: Request, error: RopewayError) -> None:
        self._remove(request)
        self._notify().failed.append((request, error))

    def _remove(self, request: Request) -> None:
        level = self._level_of(request)
        del self._levels[level][request]
        if not self._levels[level]:
            del self._levels[level]
