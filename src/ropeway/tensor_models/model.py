"""What the protocol sees of one version of a model, whether it runs itself or is an ensemble."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from time import monotonic

from ropeway.core.errors import BackpressureError, EngineClosedError, RopewayError
from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.errors import UnsupportedRequestError
from ropeway.tensor_models.request import Request, Response, SequenceId
from ropeway.tensor_models.shelf import Shelf, Taken
from ropeway.tensor_models.signature import Signature
from ropeway.tensor_models.statistics import Statistics
from ropeway.tensor_models.tensors import Tensors

MAX_SEQUENCE_ID_CHARACTERS = 128
MAX_OPEN_REQUESTS = 100_000
MAX_OPEN_BYTES = 2 << 30


class Model(ABC):
    """Lives on one event loop, and is only ever called there."""

    can_answer_once = False
    """Whether, though decoupled, it gives one response to a request that has `streams` False."""

    def __init__(self, config: Message, version: int) -> None:
        self.config = config
        self.name: str = config.name
        self.version = str(version)
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.stateful: bool = config.HasField("sequence_batching")
        self.signature = Signature(config)
        self.statistics = Statistics()
        self.open_requests: set[Request] = set()
        self._open_bytes = 0
        self.last_arrival_s = 0.0
        self.closed = False
        self.shelf: Shelf | None = None
        self.is_replaced = False
        """Set when it is unloaded or reloaded. Its ids may be live again in its successor."""
        self._awaiting_shelf: dict[SequenceId, list[Request | None]] = {}
        """What came for sequences that are on their way from the shelf. None is an abandoning."""

    def submit(self, request: Request) -> None:
        """Accept a request, or raise and change nothing. It is never answered during this call.

        From here on, the request belongs to the model.
        """
        request.arrived_s = now = monotonic()
        try:
            if self.closed:
                raise EngineClosedError(f"model '{self.name}' has been unloaded")
            sequence_id = request.sequence_id
            if isinstance(sequence_id, str) and len(sequence_id) > MAX_SEQUENCE_ID_CHARACTERS:
                raise UnsupportedRequestError(
                    "string correlation ID cannot be longer than "
                    f"{MAX_SEQUENCE_ID_CHARACTERS} characters",
                    "sequence_id",
                )
            self.signature.admit(request)
            if len(self.open_requests) >= MAX_OPEN_REQUESTS or self._open_bytes > MAX_OPEN_BYTES:
                raise BackpressureError(
                    f"Exceeds maximum queue size: model '{self.name}' has "
                    f"{len(self.open_requests)} unanswered requests, of {self._open_bytes} bytes"
                )
            if self.shelf is None or not self._waits_for_shelf(sequence_id, request):
                self._accept(request, now)
        except RopewayError as error:
            self.statistics.add_failure(error, 0.0)
            raise
        self.last_arrival_s = now
        self.open_requests.add(request)
        self._open_bytes += request.input_bytes

    def cancel(self, request: Request) -> None:
        if not request.finished and not request.cancelled:
            request.cancelled = True
            self._cancel(request)

    @property
    def is_alive(self) -> bool:
        """False once only a restart of the server can help."""
        return True

    @property
    def is_ready(self) -> bool:
        return not self.closed

    @property
    def has_live_sequences(self) -> bool:
        return False

    @property
    def outlasts_restart(self) -> bool:
        """Whether its sequences are saved at shutdown, and so need no time to end."""
        return self.shelf is not None

    def sequence_counts(self) -> dict[str, int]:
        """For the metrics: whichever of slots, slots_used, backlog, open and expired it has."""
        return {}

    def use_shelf(self, shelf: Shelf) -> None:
        self.shelf = shelf

    def save_sequences(self) -> None:  # noqa: B027
        """From now on, put each sequence on the shelf, if there is one, as soon as it is idle."""

    def abandon_sequence(self, sequence_id: SequenceId) -> None:
        """End a sequence whose END request will never come."""
        if not self._waits_for_shelf(sequence_id, None):
            self._abandon(sequence_id)

    @abstractmethod
    def hold_sequence(self, sequence_id: SequenceId) -> None:
        """Keep a sequence from expiring until `release_sequence`."""

    @abstractmethod
    def release_sequence(self, sequence_id: SequenceId) -> None: ...

    @abstractmethod
    async def close(self) -> None:
        """End every open request, and stop."""

    @abstractmethod
    def _accept(self, request: Request, now: float) -> None: ...

    @abstractmethod
    def _cancel(self, request: Request) -> None: ...

    @abstractmethod
    def _abandon(self, sequence_id: SequenceId) -> None: ...

    def _resume(self, sequence_id: SequenceId, state: Tensors) -> None:
        """Take a sequence that has come off the shelf. Only a model that has one needs this."""
        raise NotImplementedError

    def _shelve(self, sequence_id: SequenceId, state: Tensors, on_lost: Callable[[], None]) -> None:
        if self.shelf is None or self.is_replaced:
            on_lost()
        else:
            self.shelf.put(sequence_id, state, on_lost)

    def _waits_for_shelf(self, sequence_id: SequenceId, request: Request | None) -> bool:
        """A START waits too, or a kill could bring back the sequence that it replaces."""
        if sequence_id not in self._awaiting_shelf:
            if self.shelf is None or not self.shelf.holds(sequence_id):
                return False
            self._awaiting_shelf[sequence_id] = []
            self.shelf.take(sequence_id, partial(self._on_taken, sequence_id))
        self._awaiting_shelf[sequence_id].append(request)
        return True

    def _on_taken(self, sequence_id: SequenceId, taken: Taken) -> None:
        waiting, now = self._awaiting_shelf.pop(sequence_id), monotonic()
        if self.closed:
            if isinstance(taken, dict):  # Its requests have failed, so it is as it was.
                self._shelve(sequence_id, taken, lambda: None)
            return
        if isinstance(taken, dict):
            self._resume(sequence_id, taken)
        for request in waiting:
            if request is None:
                self._abandon(sequence_id)
            elif isinstance(taken, RopewayError):
                self._respond(request, Response(error=taken), now)
            else:
                try:
                    self._accept(request, now)
                except RopewayError as error:
                    self._respond(request, Response(error=error), now)

    def _fail_open_requests(self, error: RopewayError) -> None:
        for request in sorted(self.open_requests, key=lambda request: request.arrived_s):
            self._respond(request, Response(error=error), monotonic())

    def _respond(self, request: Request, response: Response, now: float) -> None:
        if request.finished:
            return
        if response.outputs is not None:
            response.outputs = self.signature.for_client(request, response.outputs)
        if response.final:
            request.finished = True
            self.open_requests.remove(request)
            self._open_bytes -= request.input_bytes
            if response.error is None:
                self.statistics.add_success(request.rows, request.arrived_s, request.started_s, now)
            else:
                self.statistics.add_failure(response.error, now - request.arrived_s)
        request.respond(response)
