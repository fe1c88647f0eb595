"""A tensor model that the replicas run. It knows which of them holds each sequence."""

import asyncio
from collections import Counter, OrderedDict, deque
from functools import partial
from time import monotonic

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ropeway.cluster.fleet import MAX_ATTEMPTS, Fleet, Member, ReplicaLostError
from ropeway.cluster.messages import Abandon, Infer, Inferred, Listing, ModelState
from ropeway.cluster.placement import remember
from ropeway.core.errors import EngineClosedError, RopewayError
from ropeway.core.sequence import SequenceId, UnknownSequenceError
from ropeway.tensor_models.errors import cancelled_error
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.signature import Signature
from ropeway.tensor_models.tensors import Tensors

MAX_SEQUENCES = 1_000_000
"""Replicas let idle sequences expire unseen, so the longest idle are forgotten past this."""

_SENT_FIELDS = (
    "inputs", "output_names", "id", "sequence_id", "start", "end", "priority", "timeout_us",
    "parameters", "caller", "streams", "string_counts",
)  # fmt: skip


class _LeftToReplica(Signature):
    """Checking and reshaping are done once, by the model itself."""

    def admit(self, request: Request) -> None:
        request.input_bytes = sum(len(tensor[2]) for tensor in request.inputs.values())

    def for_client(self, request: Request, outputs: Tensors) -> Tensors:
        return outputs


class RemoteModel(Model):
    """A sequence goes on only where its START was accepted, and only while every request of it
    is known to have arrived. Otherwise it gets the START error, whatever a replica still holds.
    """

    def __init__(self, fleet: Fleet, version: str, listing: Listing) -> None:
        super().__init__(ModelConfig.FromString(listing.config), int(version))
        self.stateful = listing.is_stateful
        self.signature = _LeftToReplica(self.config)
        self._key = self.name, self.version
        self._fleet = fleet
        self._holders = OrderedDict[SequenceId, Member]()
        self._lines: dict[SequenceId, deque[Request]] = {}
        """Calls may overtake each other, so a sequence has one on its way and the rest here."""
        self._relays: dict[Request, asyncio.Task[None]] = {}

    @property
    def is_ready(self) -> bool:
        return not self.closed and any(state.is_ready for state in self._states())

    @property
    def has_live_sequences(self) -> bool:
        return bool(self._holders)

    def sequence_counts(self) -> dict[str, int]:
        counts = Counter[str]()
        for state in self._states():
            counts.update(state.sequence_counts)
        return counts

    def hold_sequence(self, sequence_id: SequenceId) -> None:
        """Only an ensemble holds one, and that runs on the replica."""

    def release_sequence(self, sequence_id: SequenceId) -> None: ...

    async def close(self) -> None:
        self.closed = True
        self._fail_open_requests(EngineClosedError("Server stopped before the request ended"))
        for relay in self._relays.values():
            relay.cancel()

    def _states(self) -> list[ModelState]:
        reports = (member.report for member in self._fleet.members.values() if member.report)
        return [report.models[self._key] for report in reports if self._key in report.models]

    def _is_in_sequence(self, request: Request) -> bool:
        return self.stateful and bool(request.sequence_id)

    def _accept(self, request: Request, now: float) -> None:
        if self._is_in_sequence(request):
            line = self._lines.setdefault(request.sequence_id, deque())
            line.append(request)
            if len(line) > 1:
                return
        self._send(request)

    def _cancel(self, request: Request) -> None:
        """One that is still in line is dealt with when its turn comes."""
        if relay := self._relays.get(request):
            relay.cancel()

    def _abandon(self, sequence_id: SequenceId) -> None:
        if holder := self._holders.pop(sequence_id, None):
            self._fleet.tell(holder, Abandon(self._key, sequence_id))

    def _send(self, request: Request) -> None:
        self._relays[request] = relay = self._fleet.spawn(self._relay(request))
        relay.add_done_callback(partial(self._on_relayed, request))
        if request.cancelled or self.closed:
            relay.cancel()

    def _on_relayed(self, request: Request, relay: asyncio.Task[None]) -> None:
        del self._relays[request]
        error = cancelled_error() if relay.cancelled() else relay.exception()
        if not request.finished:
            if not isinstance(error, RopewayError):
                error = RopewayError(f"The router failed: {error!r}")
            is_in_doubt = relay.cancelled() or isinstance(error, ReplicaLostError)
            if self._is_in_sequence(request) and is_in_doubt:
                self._abandon(request.sequence_id)
                if not relay.cancelled():
                    error = UnknownSequenceError(request.sequence_id, self.name)
            self._respond(request, Response(error=error), monotonic())
        self._send_next(request)

    def _send_next(self, request: Request) -> None:
        line = self._lines.get(request.sequence_id)
        if line and line[0] is request:
            line.popleft()
            if line:
                self._send(line[0])
            else:
                del self._lines[request.sequence_id]

    async def _relay(self, request: Request) -> None:
        order = Infer(self._key, {name: getattr(request, name) for name in _SENT_FIELDS})
        failed: list[Member] = []
        while True:
            member = await self._member_for(request, failed)
            try:
                await self._fleet.call(member, order, partial(self._take, member, request))
                return
            except UnknownSequenceError:
                self._holders.pop(request.sequence_id, None)
                raise
            except ReplicaLostError:
                failed.append(member)
                needs_state = self._is_in_sequence(request) and not request.start
                if needs_state or request.started_s or len(failed) == MAX_ATTEMPTS:
                    raise

    async def _member_for(self, request: Request, failed: list[Member]) -> Member:
        if not self._is_in_sequence(request):
            candidates = await self._fleet.candidates(failed)
            if request.sequence_id:  # It may pass the id on to a model that does keep state.
                return max(candidates, key=lambda m: hash((m.id, request.sequence_id)))
            return min(candidates, key=lambda member: len(member.calls))
        holder = self._holders.get(request.sequence_id)
        if holder and (not request.start or (holder.is_serving and holder not in failed)):
            return holder
        if not request.start:
            raise UnknownSequenceError(request.sequence_id, self.name)
        candidates = await self._fleet.candidates(failed)
        member = min(candidates, key=lambda member: member.sequence_count)
        member.sequence_count += 1
        return member

    def _take(self, member: Member, request: Request, answer: Inferred) -> None:
        now = monotonic()
        if not request.started_s and self._is_in_sequence(request):
            self._on_accepted(member, request)
        request.started_s = max(request.arrived_s, now - answer.compute_s)
        if answer.is_backlogged:
            request.on_backlog()
        if response := answer.response:
            request.rows = answer.rows
            response.error = answer.failure.error() if answer.failure else None
            self._respond(request, response, now)
        if self.decoupled or request.finished:
            self._send_next(request)

    def _on_accepted(self, member: Member, request: Request) -> None:
        if request.end:
            self._holders.pop(request.sequence_id, None)
            member.sequence_count -= 1
        else:
            remember(self._holders, request.sequence_id, member, MAX_SEQUENCES)
