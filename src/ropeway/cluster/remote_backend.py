"""The `Backend` of a router, whose requests the replicas run."""

import asyncio
import logging
import threading
import uuid
from concurrent.futures import wait
from functools import partial

from ropeway.cluster.fleet import Fleet
from ropeway.cluster.generation import Generation
from ropeway.cluster.messages import Progress, ReleaseCache
from ropeway.core.channel import Channel, Outbox
from ropeway.core.errors import EngineClosedError, ExecutionError, RequestAbortedError, RopewayError
from ropeway.core.handle import RequestHandle
from ropeway.core.request import GenerationRequest, PreparedRequest
from ropeway.core.results import GenerationResult, TokenChunk
from ropeway.engine.backend import GenerationHandle

logger = logging.getLogger(__name__)

_Channel = Channel[TokenChunk, GenerationResult]


class RemoteBackend:
    """The replicas' client for one model. Call `submit` on the fleet's loop, and `close` off it."""

    def __init__(self, fleet: Fleet, model: str) -> None:
        self.is_alive = self.is_accepting = True
        self._model = model
        self._fleet = fleet
        self._outbox = Outbox()
        self._open: dict[_Channel, asyncio.Task[None]] = {}

    def submit(self, request: PreparedRequest) -> GenerationHandle:
        if not self.is_accepting:
            raise EngineClosedError("The engine is shutting down, and takes no new requests.")
        request_id, channel = uuid.uuid4().hex, _Channel(self._outbox)
        generation = Generation(
            self._fleet, self._model, request, request_id, partial(self._pass_on, channel)
        )
        self._open[channel] = self._fleet.spawn(self._run(generation, channel))
        return RequestHandle(
            request_id,
            channel,
            lambda: self._cancel(channel, RequestAbortedError("The request was aborted.")),
        )

    def require_room(self, request: GenerationRequest) -> None:
        """The queues are the replicas', and the prompt decides which it goes to."""

    def link_prompt_cache(self, prompt_cache_key: str, earlier_key: str) -> None:
        fleet = self._fleet
        fleet.loop.call_soon_threadsafe(fleet.placement.chain, prompt_cache_key, earlier_key)

    def release_prompt_cache(self, prompt_cache_key: str, cache_salt: str | None) -> None:
        def release() -> None:
            owner = self._fleet.placement.owner(prompt_cache_key, cache_salt)
            if member := self._fleet.members.get(owner or ""):
                self._fleet.tell(member, ReleaseCache(prompt_cache_key, cache_salt))

        self._fleet.loop.call_soon_threadsafe(release)

    def stop_accepting(self) -> None:
        self.is_accepting = False

    def drain(self, timeout_s: float) -> bool:
        self.stop_accepting()
        futures = [channel.future for channel in list(self._open)]
        return not wait(futures, min(timeout_s, threading.TIMEOUT_MAX)).not_done

    def close(self) -> None:
        async def cancel_all() -> None:
            for channel in list(self._open):
                self._cancel(channel, EngineClosedError("The engine is closed."))

        self.is_alive = self.is_accepting = False
        asyncio.run_coroutine_threadsafe(cancel_all(), self._fleet.loop).result()

    async def _run(self, generation: Generation, channel: _Channel) -> None:
        try:
            self._end(channel, await generation.run())
        except RopewayError as error:
            self._end(channel, error)
        except Exception as cause:
            logger.exception("A request failed in the router")
            self._end(channel, ExecutionError.caused_by(cause, "The router failed"))
        finally:
            self._fleet.moved_count += generation.has_moved

    def _pass_on(self, channel: _Channel, progress: Progress) -> None:
        if not channel.admitted:
            channel.admit()
        for chunk in progress.chunks:
            channel.put(chunk)
        self._outbox.take().deliver()

    def _cancel(self, channel: _Channel, error: RopewayError) -> None:
        if task := self._open.get(channel):
            task.cancel()
        self._end(channel, error)

    def _end(self, channel: _Channel, outcome: GenerationResult | RopewayError) -> None:
        if not channel.ended:
            del self._open[channel]
            channel.end(outcome)
            self._outbox.take().deliver()
