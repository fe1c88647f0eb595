"""The replicas as the router sees them. Ray says who they are, and carries the calls."""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from grpc import RpcError
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException

from ropeway.cluster.messages import Control, Failure, Order, Report, Watch
from ropeway.cluster.placement import Placement
from ropeway.core.errors import (
    AdmissionTimeoutError,
    BackpressureError,
    EngineClosedError,
    ExecutionError,
    RopewayError,
)
from ropeway.engine.settings import EngineSettings

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 4
"""A request that is itself what kills replicas must not be passed to them all."""

# A machine that loses power closes no connection. Ray drops its replicas, and they fall silent.
_SILENCE_AFTER_LEAVING_S = 5.0
_RECONNECT_AFTER_S = 1.0


class ReplicaLostError(EngineClosedError):
    def __init__(self) -> None:
        super().__init__("The replica that was serving the request has stopped.")


@dataclass(eq=False, slots=True)
class Member:
    """A replica, for as long as the router is in touch with it. Once lost, it stays lost."""

    id: str
    report: Report | None = None
    """None until it is ready for work."""
    is_leaving: bool = False
    is_lost: bool = False
    sequence_count: int = 0
    """As last reported, and kept roughly up to date since."""
    quiet_report_count: int = 0
    watch: asyncio.Timeout | None = None
    calls: set[asyncio.Timeout] = field(default_factory=set)
    """Each one's timeout is the means to end it."""

    @property
    def directory_id(self) -> str | None:
        return self.report.directory_id if self.report else None

    def fingerprint_of(self, model: str) -> str | None:
        return self.report.fingerprints.get(model) if self.report else None

    @property
    def is_serving(self) -> bool:
        return self.report is not None and not (self.is_leaving or self.is_lost)


class Fleet:
    """Lives on the router's event loop."""

    of_application: ClassVar[dict[str, "Fleet"]] = {}
    """Serve makes the request router, which finds its fleet here."""

    def __init__(self, replicas: "DeploymentHandle[Any]", limits: EngineSettings) -> None:
        self.loop = asyncio.get_running_loop()
        self.members: dict[str, Member] = {}
        self.placement = Placement(limits.max_in_flight)
        self.controls: dict[str, Control] = {}
        """The last for each model, which a new replica must catch up on."""
        self.reports = asyncio.Queue[Report]()
        """Every member's, for the repository to take."""
        self.moved_count = 0
        """Generations that lost their replica after they had started."""
        self._limits = limits
        self._listed: set[str] = set()
        self._joined = asyncio.Event()
        self._waiting_count = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._application = replicas.app_name
        self.of_application[self._application] = self
        self._replicas = replicas.options(stream=True)

    @property
    def serving(self) -> list[Member]:
        return [member for member in self.members.values() if member.is_serving]

    async def candidates(self, avoided: Collection[Member] = ()) -> list[Member]:
        """Those that take new work. With none, it waits as a request would in a queue."""
        while not (serving := self.serving):
            if self._waiting_count >= self._limits.max_queue_size:
                raise BackpressureError("No replica is running, and the queue for one is full.")
            timeout_ms = self._limits.admission_timeout_ms
            self._waiting_count += 1
            try:
                await self.next_joining(timeout_ms / 1000 if timeout_ms > 0 else None)
            except TimeoutError:
                raise AdmissionTimeoutError(f"No replica ran within {timeout_ms:g} ms.") from None
            finally:
                self._waiting_count -= 1
        return [member for member in serving if member not in avoided] or serving

    async def next_joining(self, timeout_s: float | None = None) -> None:
        self._joined.clear()
        await asyncio.wait_for(self._joined.wait(), timeout_s)

    async def call(self, member: Member, order: Order, on_answer: Callable[[Any], None]) -> None:
        """Raises the error that the replica ends it with, or `ReplicaLostError`."""
        if member.is_lost:
            raise ReplicaLostError
        timeout = asyncio.timeout(None)
        if isinstance(order, Watch):
            member.watch = timeout
        else:
            member.calls.add(timeout)
        answers: Any = self._replicas.remote(member.id, order)
        try:
            async with timeout:
                async for answer in answers:
                    if isinstance(answer, Failure):
                        raise answer.error()
                    on_answer(answer)
        except RayTaskError as error:
            logger.error("Replica %s failed: %s", member.id, error)
            raise ExecutionError("A replica failed. Its log has the cause.") from error
        except (TimeoutError, RayError, RayServeException, RpcError) as error:
            raise ReplicaLostError from error
        finally:
            member.calls.discard(timeout)
            answers.cancel()

    async def ask(self, member: Member, order: Order) -> Any:
        """For an order that has one answer, or none."""
        answers: list[object] = []
        await self.call(member, order, answers.append)
        return answers[0] if answers else None

    def tell(self, member: Member, order: Order) -> None:
        """For an order that only frees something, and so may be lost."""

        async def send() -> None:
            with suppress(RopewayError):
                await self.ask(member, order)

        self.spawn(send())

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        # In a context of its own, or Serve would end its calls with the request that began it.
        task = self.loop.create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def aclose(self) -> None:
        del self.of_application[self._application]
        self._listed.clear()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def on_listed(self, replica_ids: set[str]) -> None:
        self._listed = replica_ids
        for member in self.members.values():
            if member.id not in replica_ids and not member.is_leaving:
                member.is_leaving = True
                self._end_watch(member, _SILENCE_AFTER_LEAVING_S)
        self._watch_newcomers()

    def on_died(self, replica_id: str) -> None:
        self._listed.discard(replica_id)
        if member := self.members.get(replica_id):
            self._end_watch(member, 0)

    def _watch_newcomers(self) -> None:
        for replica_id in self._listed - self.members.keys():
            self.members[replica_id] = member = Member(replica_id)
            self.spawn(self._watch(member))

    async def _watch(self, member: Member) -> None:
        order = Watch(list(self.controls.values()))
        try:
            with suppress(RopewayError):
                if member.id in self._listed:
                    await self.call(member, order, lambda report: self._take(member, report))
        finally:
            member.is_lost, member.watch = True, None
            del self.members[member.id]
            for timeout in member.calls:
                if not timeout.expired():
                    timeout.reschedule(0)
            if member.report:
                self.placement.remove_replica(member.id)
        if member.report:
            logger.info(
                "Replica %s has %s", member.id, "left" if member.is_leaving else "been lost"
            )
        self.loop.call_later(_RECONNECT_AFTER_S, self._watch_newcomers)  # If Ray still lists it.

    def _take(self, member: Member, report: Report) -> None:
        if member.report is None:
            logger.info("Replica %s has joined", member.id)
            self.placement.add_replica(member.id, report.cache_tokens)
            self._joined.set()
        member.report = report
        self.placement.resize_cache(member.id, report.cache_tokens)
        member.sequence_count = sum(
            model.sequence_counts.get("open", 0) for model in report.models.values()
        )
        self.reports.put_nowait(report)
        if member.is_leaving:
            is_quiet = not (member.calls or report.has_live_sequences)
            member.quiet_report_count = member.quiet_report_count + 1 if is_quiet else 0
            # Two, since one may have been written just before a sequence started.
            is_done = member.quiet_report_count >= 2
            self._end_watch(member, 0 if is_done else _SILENCE_AFTER_LEAVING_S)

    def _end_watch(self, member: Member, after_s: float) -> None:
        if member.watch and not member.watch.expired():
            member.watch.reschedule(self.loop.time() + after_s)
