"""A tensor model that the replicas run. It knows which of them holds each sequence."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from time import monotonic

from ropeway.cluster.fleet import MAX_ATTEMPTS, Fleet, Member, ReplicaLostError
from ropeway.cluster.messages import Abandon, Infer, Inferred, Listing, ModelState
from ropeway.cluster.placement import remember
from ropeway.core.errors import EngineClosedError, RopewayError
from ropeway.core.sequence import SequenceId, SequenceQueues, UnknownSequenceError
from ropeway.storage.errors import StorageError
from ropeway.tensor_models.config.messages import ModelConfig
from ropeway.tensor_models.errors import cancelled_error
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.persistence.store import SequenceStore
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
    """The router's stand-in for a model of the replicas.

    A sequence goes on only where its START was accepted, and only while every request of it is
    known to have arrived. Otherwise it gets the START error, whatever a replica still holds.

    What it saves of a sequence is the id of its holder's state directory. Like any saved state,
    that is deleted before the next request runs, so it cannot lead to a stale copy.
    """

    def __init__(
        self,
        fleet: Fleet,
        version: str,
        listing: Listing,
        store: SequenceStore | None,
        joined_by_s: float,
    ) -> None:
        """Until `joined_by_s`, a saved sequence waits for its holder to start."""
        super().__init__(ModelConfig.FromString(listing.config), int(version), store)
        self._joined_by_s = joined_by_s
        self.stateful = listing.is_stateful
        self.signature = _LeftToReplica(self.config)
        self._key = self.name, self.version
        self._fleet = fleet
        self._holders = OrderedDict[SequenceId, Member | str]()
        """A directory's id stands for the holder of a sequence that has just left the store."""
        self._queues = SequenceQueues[Request]()
        """Calls may overtake each other, so a sequence has one on its way and the rest here."""
        self._relays: dict[Request, asyncio.Task[None]] = {}

    @property
    def is_ready(self) -> bool:
        return not self.closed and any(state.is_ready for state in self._states())

    @property
    def has_live_sequences(self) -> bool:
        return self.stateful and self.store is None and bool(self._holders)

    def sequence_counts(self) -> dict[str, int]:
        counts = Counter[str]()
        for state in self._states():
            counts.update(state.sequence_counts)
        return counts

    def idle_ids(self, directory_id: str) -> list[SequenceId]:
        """The sequences with no open request that are thought to be in a replica's directory."""
        return [
            sequence_id
            for sequence_id, holder in self._holders.items()
            if _directory_of(holder) == directory_id and sequence_id not in self._queues
        ]

    def forget(self, sequence_ids: Iterable[SequenceId]) -> None:
        for sequence_id in sequence_ids:
            self._holders.pop(sequence_id, None)

    async def close(self) -> None:
        self.closed = True
        if self.store is not None:
            in_doubt = {request.sequence_id for request in self._relays if not request.finished}
            for sequence_id, holder in self._holders.items():
                is_known = isinstance(holder, str) or sequence_id not in in_doubt
                if is_known and (directory_id := _directory_of(holder)):
                    self._save(sequence_id, {"directory": ("UINT8", (), directory_id.encode())})
                else:
                    self.store.lost_count += 1
        self._fail_open_requests(EngineClosedError("Server stopped before the request ended"))
        for relay in self._relays.values():
            relay.cancel()

    def _states(self) -> list[ModelState]:
        reports = (member.report for member in self._fleet.members.values() if member.report)
        return [report.models[self._key] for report in reports if self._key in report.models]

    def _is_in_sequence(self, request: Request) -> bool:
        return self.stateful and bool(request.sequence_id)

    def _accept(self, request: Request, now: float) -> None:
        if not self._is_in_sequence(request) or self._queues.push(request.sequence_id, request):
            self._send(request)

    def _cancel(self, request: Request) -> None:
        """One that is still queued is dealt with when its turn comes."""
        if relay := self._relays.get(request):
            relay.cancel()

    def _abandon(self, sequence_id: SequenceId) -> None:
        if isinstance(holder := self._holders.pop(sequence_id, None), Member):
            self._fleet.tell(holder, Abandon(self._key, sequence_id))

    def _resume(self, sequence_id: SequenceId, state: Tensors) -> None:
        remember(self._holders, sequence_id, state["directory"][2].decode(), MAX_SEQUENCES)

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
                    cause = "The replica that held it was lost"
                    error = UnknownSequenceError(request.sequence_id, self.name, cause)
            self._respond(request, Response(error=error), monotonic())
        self._send_next(request)

    def _send_next(self, request: Request) -> None:
        if following := self._queues.advance(request.sequence_id, request):
            self._send(following)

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
                self._holders.pop(request.sequence_id, None)  # The request may have run there.

    async def _member_for(self, request: Request, failed: list[Member]) -> Member:
        needs_state = self._is_in_sequence(request) and not request.start
        holder = await self._holder_of(request.sequence_id, waits=not request.start)
        if holder and (needs_state or (holder.is_serving and holder not in failed)):
            return holder
        if needs_state:
            raise UnknownSequenceError(request.sequence_id, self.name)
        candidates = await self._fleet.candidates(failed)
        if not request.sequence_id:
            return min(candidates, key=lambda member: len(member.calls))
        if not self.stateful:  # It may pass the id on to a model that does keep state.
            return max(candidates, key=lambda m: hash((m.id, request.sequence_id)))
        member = min(candidates, key=lambda member: member.sequence_count)
        member.sequence_count += 1
        return member

    async def _holder_of(self, sequence_id: SequenceId, *, waits: bool) -> Member | None:
        while isinstance(holder := self._holders.get(sequence_id), str):
            found = [m for m in self._fleet.members.values() if m.directory_id == holder]
            wait_s = self._joined_by_s - monotonic()
            if len(found) == 1:  # Of a directory and its copy, either may be the stale one.
                self._holders[sequence_id] = found[0]
            elif found or not waits or wait_s <= 0:
                del self._holders[sequence_id]
            else:
                with suppress(TimeoutError):
                    await self._fleet.next_joining(wait_s)
        return holder

    def _take(self, member: Member, request: Request, answer: Inferred) -> None:
        now = monotonic()
        if answer.failure and issubclass(answer.failure.kind, StorageError | EngineClosedError):
            if request.start:  # It may not have replaced a stale copy that the replica has.
                self._holders.pop(request.sequence_id, None)
        elif not request.started_s and request.sequence_id:
            self._on_accepted(member, request)
        request.started_s = max(request.arrived_s, now - answer.compute_s)
        if answer.is_backlogged:
            request.on_backlog()
        if response := answer.response:
            request.rows, request.phases = answer.rows, answer.phases
            response.error = answer.failure.error() if answer.failure else None
            self._respond(request, response, now)
        if self.decoupled or request.finished:
            self._send_next(request)

    def _on_accepted(self, member: Member, request: Request) -> None:
        if request.end:
            self._holders.pop(request.sequence_id, None)
            member.sequence_count -= 1
        elif self.stateful or request.start or request.sequence_id in self._holders:
            remember(self._holders, request.sequence_id, member, MAX_SEQUENCES)


def _directory_of(holder: Member | str) -> str | None:
    return holder if isinstance(holder, str) else holder.directory_id
