"""What the routes take for an `InferenceEngine`, while the replicas do the generating."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from ropeway.cluster.fleet import Fleet
from ropeway.cluster.generation import Generation
from ropeway.cluster.messages import Progress, ReleaseCache
from ropeway.core.channel import Outbox
from ropeway.core.errors import EngineClosedError, ExecutionError, RequestAbortedError, RopewayError
from ropeway.core.handle import RequestHandle
from ropeway.core.request import GenerationRequest
from ropeway.core.results import GenerationResult
from ropeway.engine.bulk import GenerationHandle
from ropeway.engine.engine import InferenceEngine
from ropeway.engine.pipeline import RequestPipeline
from ropeway.engine.scheduling.base import GenerationChannel
from ropeway.engine.sequence import GenerationSequence
from ropeway.models.language_model import LanguageModel

logger = logging.getLogger(__name__)


class RemoteEngine:
    """Only `prepare`, `release_prompt_cache` and `chain` may be called off the fleet's loop."""

    def __init__(self, fleet: Fleet, model: LanguageModel) -> None:
        self.model = model
        self.pipeline = RequestPipeline(model)
        self.is_alive = self.is_accepting = True
        self.moved_count = 0
        """Requests that lost their replica after they had started."""
        self._fleet = fleet
        self._outbox = Outbox()
        self._open: dict[GenerationChannel, asyncio.Task[None] | None] = {}

    def as_engine(self) -> InferenceEngine:
        return cast(InferenceEngine, self)

    def prepare(self, request: GenerationRequest) -> GenerationRequest:
        return self.pipeline.prepare(request)

    def submit(self, request: GenerationRequest) -> GenerationHandle:
        """`request` must be prepared."""
        handle, channel = self.hold_back(request.caller, None)
        self._start(request, handle.request_id, channel)
        return handle

    def open_sequence(self, token_ids: Iterable[int] = ()) -> GenerationSequence:
        """Its tokens are held here, so it outlasts any replica."""
        return GenerationSequence(self, token_ids)

    def release_prompt_cache(self, prompt_cache_key: str, cache_salt: str | None = None) -> None:
        def release() -> None:
            owner = self._fleet.placement.owner(prompt_cache_key, cache_salt)
            if member := self._fleet.members.get(owner or ""):
                self._fleet.tell(member, ReleaseCache(prompt_cache_key, cache_salt))

        self._fleet.loop.call_soon_threadsafe(release)

    def chain(self, key: str, earlier_key: str) -> None:
        self._fleet.loop.call_soon_threadsafe(self._fleet.placement.chain, key, earlier_key)

    async def close(self, timeout_s: float) -> None:
        """Refuses new requests, and ends those that are still open after the timeout."""
        self.is_accepting = False
        try:
            if futures := [channel.future for channel in self._open]:
                endings = asyncio.gather(*map(asyncio.wrap_future, futures), return_exceptions=True)
                await asyncio.wait([endings], timeout=timeout_s)
        finally:
            self.is_alive = False
            for channel in list(self._open):
                self.end_early(channel, EngineClosedError("The engine is closed."))

    # A `GenerationSequence` takes its turns through the next three.

    def hold_back(
        self, caller: str | None, on_created: Callable[[GenerationHandle], object] | None
    ) -> tuple[GenerationHandle, GenerationChannel]:
        if not self.is_accepting:
            raise EngineClosedError("The engine is shutting down, and takes no new requests.")
        channel = GenerationChannel(self._outbox)
        self._open[channel] = None
        handle = RequestHandle(
            uuid.uuid4().hex,
            channel,
            lambda: self.end_early(channel, RequestAbortedError("The request was aborted.")),
        )
        if on_created:
            on_created(handle)
        return handle, channel

    def let_in(
        self, request: GenerationRequest, request_id: str, channel: GenerationChannel
    ) -> None:
        self._start(self.prepare(request), request_id, channel)

    def end_early(self, channel: GenerationChannel, error: RopewayError) -> None:
        if task := self._open.get(channel):
            task.cancel()
        self._end(channel, error)

    def _start(self, request: GenerationRequest, id_: str, channel: GenerationChannel) -> None:
        if not channel.ended:
            generation = Generation(self._fleet, request, id_, partial(self._pass_on, channel))
            self._open[channel] = self._fleet.spawn(self._run(generation, channel))

    async def _run(self, generation: Generation, channel: GenerationChannel) -> None:
        try:
            self._end(channel, await generation.run())
        except RopewayError as error:
            self._end(channel, error)
        except Exception as cause:
            logger.exception("A request failed in the router")
            self._end(channel, ExecutionError.caused_by(cause, "The router failed"))
        finally:
            self.moved_count += generation.has_moved

    def _pass_on(self, channel: GenerationChannel, progress: Progress) -> None:
        if not channel.admitted:
            channel.admit()
        for chunk in progress.chunks:
            channel.put(chunk)
        self._outbox.take().deliver()

    def _end(self, channel: GenerationChannel, outcome: GenerationResult | RopewayError) -> None:
        if not channel.ended:
            del self._open[channel]
            channel.end(outcome)
            self._outbox.take().deliver()
