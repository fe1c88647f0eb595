"""What the protocol sees of one version of a model, whether it runs itself or is an ensemble."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from time import monotonic

from ropeway.core.errors import BackpressureError, EngineClosedError, RopewayError
from ropeway.core.sequence import MAX_SEQUENCE_ID_CHARACTERS, SequenceId
from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.errors import UnsupportedRequestError
from ropeway.tensor_models.persistence.store import SequenceStore, Taken
from ropeway.tensor_models.request import Request, Response, ignore
from ropeway.tensor_models.signature import Signature
from ropeway.tensor_models.statistics import Statistics
from ropeway.tensor_models.tensors import Tensors

MAX_OPEN_REQUESTS = 100_000
MAX_OPEN_BYTES = 2 << 30


class Model(ABC):
    """One version of a model. It lives on one event loop, and is only ever called there."""

    can_answer_once = False
    """Whether, though decoupled, it gives one response to a request that has `streams` False."""

    def __init__(self, config: Message, version: int, store: SequenceStore | None = None) -> None:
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
        self.store = store
        self.is_replaced = False
        """Set when it is unloaded or reloaded. Its ids may be live again in its successor."""
        self._resuming: dict[SequenceId, list[Request | None]] = {}
        """What came for sequences that are on their way from the store. None is an abandoning."""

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
            if not self._waits_for_store(sequence_id, request):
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
        return self.store is not None

    def sequence_counts(self) -> dict[str, int]:
        """Whichever of the metrics slots, slots_used, backlog, open, parked and expired it has."""
        return {} if self.store is None else {"parked": len(self.store)}

    def has_sequence(self, sequence_id: SequenceId) -> bool:
        """Whether the sequence is live or saved."""
        is_saved = self.store is not None and self.store.holds(sequence_id)
        return is_saved or sequence_id in self._resuming

    def save_sequences(self) -> None:  # noqa: B027
        """From now on, put each sequence in the store, if there is one, as soon as it is idle."""

    def abandon_sequence(self, sequence_id: SequenceId) -> None:
        """End a sequence whose END request will never come."""
        if not self._waits_for_store(sequence_id, None):
            self._abandon(sequence_id)

    def hold_sequence(self, sequence_id: SequenceId) -> None:  # noqa: B027
        """Keep a sequence from expiring until `release_sequence`."""

    def release_sequence(self, sequence_id: SequenceId) -> None: ...  # noqa: B027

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
        """Take a sequence that has come from the store. Only a model that has one needs this."""
        raise NotImplementedError

    def _save(
        self, sequence_id: SequenceId, state: Tensors, on_lost: Callable[[], None] = lambda: None
    ) -> None:
        if self.store is None or self.is_replaced:
            on_lost()
        else:
            self.store.put(sequence_id, state, on_lost)

    def _waits_for_store(self, sequence_id: SequenceId, request: Request | None) -> bool:
        """A START waits too, or a kill could bring back the sequence that it replaces."""
        if sequence_id not in self._resuming:
            if self.store is None or not self.store.holds(sequence_id):
                return False
            self._resuming[sequence_id] = []
            self.store.take(sequence_id, partial(self._on_taken, sequence_id))
        self._resuming[sequence_id].append(request)
        return True

    def _on_taken(self, sequence_id: SequenceId, taken: Taken) -> None:
        waiting, now = self._resuming.pop(sequence_id), monotonic()
        if self.closed:
            # Its requests have failed, so it is as it was.
            if isinstance(taken, dict) and None not in waiting:
                self._save(sequence_id, taken)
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
        respond = request.respond
        if response.final:
            request.finished = True
            request.respond = ignore  # It may refer to the request, which the collector would free.
            self.open_requests.remove(request)
            self._open_bytes -= request.input_bytes
            if response.error is None:
                self.statistics.add_success(request, now)
            else:
                self.statistics.add_failure(response.error, now - request.arrived_s)
        respond(response)
