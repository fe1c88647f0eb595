"""What the protocol sees of one version of a model, whether it runs itself or is an ensemble."""

from abc import ABC, abstractmethod
from time import monotonic

from ropeway.core.errors import BackpressureError, EngineClosedError, RopewayError
from ropeway.sequences.config.messages import Message
from ropeway.sequences.errors import UnsupportedRequestError
from ropeway.sequences.request import Request, Response, SequenceId
from ropeway.sequences.signature import Signature
from ropeway.sequences.statistics import Statistics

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

    @abstractmethod
    def hold_sequence(self, sequence_id: SequenceId) -> None:
        """Keep a sequence from expiring until `release_sequence`."""

    @abstractmethod
    def release_sequence(self, sequence_id: SequenceId) -> None: ...

    @abstractmethod
    def abandon_sequence(self, sequence_id: SequenceId) -> None:
        """End a sequence whose END request will never come."""

    @abstractmethod
    async def close(self) -> None:
        """End every open request, and stop."""

    @abstractmethod
    def _accept(self, request: Request, now: float) -> None: ...

    @abstractmethod
    def _cancel(self, request: Request) -> None: ...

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
