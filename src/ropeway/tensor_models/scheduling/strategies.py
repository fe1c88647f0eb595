"""The rules that choose a batch among the requests that are ready to run."""

from collections.abc import Iterable
from math import ceil, inf

from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.request import Request
from ropeway.tensor_models.tensors import Shape, Tensors, zeros

# minimum_slot_utilization is a 32-bit float, in which 0.3 times 10 slots is just above 3.
_FLOAT32_SLACK = 1e-6


class Strategy:
    """The batching rule of one queue. `choose` returns nothing while the batch gathers."""

    def __init__(self, config: Message, enough_rows: int, max_delay_us: int) -> None:
        self._max_rows: int = max(1, config.max_batch_size)
        self._max_delay_s = max_delay_us / 1e6
        self._enough_rows = enough_rows
        self.deadline_s = inf
        """When the batch that is gathering runs at the latest."""
        self._ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
        self._shapes_vary = any(tensor.optional for tensor in config.input) or any(
            -1 in tensor.dims for tensor in (*config.input, *config.sequence_batching.state)
        )

    def _shapes(self, request: Request) -> dict[str, Shape] | None:
        """Requests can share a batch if these are equal."""
        if not self._shapes_vary:
            return None
        return {
            name: () if name in self._ragged else shape[1:]
            for name, (_, shape, _) in request.model_inputs.items()
        }

    def _has_gathered(self, rows: int, oldest_s: float, now: float) -> bool:
        # The delay runs from when the request began to wait, even if the instance was busy then.
        due_s = oldest_s + self._max_delay_s
        has_gathered = rows >= self._enough_rows or now >= due_s
        self.deadline_s = inf if has_gathered else due_s
        return has_gathered


class Direct(Strategy):
    """The Direct strategy: row n of the batch is slot n, with padding in idle slots."""

    def __init__(self, config: Message, padding_controls: Tensors) -> None:
        direct = config.sequence_batching.direct
        slots = max(1, config.max_batch_size)
        enough = ceil(slots * direct.minimum_slot_utilization * (1 - _FLOAT32_SLACK))
        super().__init__(config, enough, direct.max_queue_delay_microseconds)
        self._padding_controls = padding_controls
        self._waits = enough > 1 and self._max_delay_s > 0
        self._passed_over: list[Request] = []

    def choose(self, ready: dict[int, Request], now: float) -> list[Request]:
        runnable = self._alike(ready) if self._shapes_vary else ready
        if self._waits:
            oldest_s = min(request.waiting_since_s for request in ready.values())
            if not self._has_gathered(len(runnable), oldest_s, now):
                return []
        if self._shapes_vary:
            self._passed_over = [request for slot, request in ready.items() if slot not in runnable]
        width = max(runnable) + 1
        padding = self._padding_like(runnable[min(runnable)]) if len(runnable) < width else None
        return [request for slot in range(width) if (request := runnable.get(slot, padding))]

    def _alike(self, ready: dict[int, Request]) -> dict[int, Request]:
        # The lowest slot sets the shapes, unless it would starve a request that it passed over.
        longest_waiting = next(iter(ready.values()))
        leader = longest_waiting if longest_waiting in self._passed_over else ready[min(ready)]
        shapes = self._shapes(leader)
        return {slot: request for slot, request in ready.items() if self._shapes(request) == shapes}

    def _padding_like(self, request: Request) -> Request:
        inputs = {name: zeros(*tensor[:2]) for name, tensor in request.model_inputs.items()}
        return Request(
            {},
            request.output_names,
            model_inputs=inputs | self._padding_controls,
            rows=0,
            finished=True,
        )


class InOrder(Strategy):
    """First come, first served: the rule of both Oldest and `dynamic_batching`."""

    def __init__(self, config: Message, batcher: Message) -> None:
        self._preferred = frozenset(batcher.preferred_batch_size)
        enough = max(self._preferred, default=max(1, config.max_batch_size))
        super().__init__(config, enough, batcher.max_queue_delay_microseconds)

    def choose(self, ready: dict[int, Request], now: float) -> list[Request]:
        return self.choose_from(ready.values(), now)

    def choose_from(self, queue: Iterable[Request], now: float) -> list[Request]:
        batch: list[Request] = []
        rows = preferred_length = 0
        shapes = None
        can_grow = True
        for request in queue:
            if not batch:
                shapes = self._shapes(request)
            elif rows + request.rows > self._max_rows or self._shapes(request) != shapes:
                can_grow = False
                break
            batch.append(request)
            rows += request.rows
            if rows in self._preferred:
                preferred_length = len(batch)
        oldest_s = batch[0].waiting_since_s
        overdue = 0 < self._max_delay_s <= now - oldest_s
        if preferred_length and not overdue:
            del batch[preferred_length:]
        elif can_grow and not self._has_gathered(rows, oldest_s, now):
            return []
        self.deadline_s = inf
        return batch
