"""The `Backend` of an engine in this process."""

import threading
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from ropeway.core.errors import (
    EngineClosedError,
    InvalidRequestError,
    RequestAbortedError,
    RopewayError,
)
from ropeway.core.handle import RequestHandle
from ropeway.core.pooling import PoolingRequest
from ropeway.core.request import GenerationRequest, PreparedRequest
from ropeway.core.worker import Worker
from ropeway.engine.backend import GenerationHandle
from ropeway.engine.output import BaseOutputProcessor, OutputProcessor, SerialOutputProcessor
from ropeway.engine.pipeline import RequestPipeline
from ropeway.engine.pooling.scheduler import PoolingOutput
from ropeway.engine.scheduling.base import BaseScheduler, GenerationChannel
from ropeway.engine.scheduling.scheduler import StepScheduler
from ropeway.models.language_model import LanguageModel

OnCreated = Callable[[GenerationHandle], object] | None


class LocalBackend:
    """Takes requests from callers' threads to the scheduler, and gives each its handle.

    `model` is None if it is served serially. Every method is thread-safe.
    """

    def __init__(
        self,
        scheduler: BaseScheduler[Any, Any],
        worker: Worker[Any, Any],
        model: LanguageModel | None,
    ) -> None:
        self._scheduler = scheduler
        self._worker = worker
        self.pipeline = RequestPipeline(model) if model else None
        self._is_draining = False
        # The engine, its sequences and its open requests all refer to this. So the worker ends once
        # they are all gone, or at interpreter exit.
        weakref.finalize(self, worker.close)

    @property
    def is_alive(self) -> bool:
        return self._worker.is_alive

    @property
    def is_accepting(self) -> bool:
        return self._worker.is_alive and not self._is_draining

    def prepare(self, request: GenerationRequest) -> GenerationRequest:
        if not isinstance(request, GenerationRequest):
            raise InvalidRequestError(f"Expected a GenerationRequest, not {request!r:.40}.")
        if self.pipeline:
            return self.pipeline.prepare(request)
        request.validate()
        if request.n > 1:
            raise InvalidRequestError("n must be 1 for a model that is served serially.", "n")
        return request

    def require_room(self, request: GenerationRequest) -> None:
        if not self._scheduler.queue.may_be_full:
            return
        try:
            request.validate_options()
        except InvalidRequestError:
            return  # `prepare` will say so, since a retry can't help.
        self.require_open()  # before the lock, which a stuck worker may hold
        with self._worker.editing() as now:
            self._scheduler.require_room(uuid.uuid4().hex, request, now)

    def submit(
        self, request: GenerationRequest, on_created: OnCreated = None, *, exempt: bool = False
    ) -> GenerationHandle:
        """An `exempt` request escapes the queue's bound and timeout."""
        self.require_open()
        request_id = uuid.uuid4().hex
        add = partial(self._scheduler.add, self._new_output(request_id, request), exempt=exempt)
        return self._open_handle(request_id, on_created, add)[0]

    def adopt(
        self,
        request: GenerationRequest,
        request_id: str,
        choice: int | None = None,
        token_ids: Sequence[int] = (),
    ) -> GenerationHandle:
        """Run a prepared request for a router, under the router's id.

        With `choice`, run only that choice, as if it had already sampled `token_ids`. They yield no
        chunks, and the result has no true logprobs for them. It has had its wait elsewhere, so the
        queue's bound and timeout spare it.
        """
        self.require_open()
        if choice is None:
            output = self._new_output(request_id, request)
        else:
            assert self.pipeline
            scores = None if token_ids else request.prompt_logprobs
            request = self.pipeline.prepare(replace(request, n=1, prompt_logprobs=scores))
            output = OutputProcessor(request_id, request, self.pipeline.model, choice)
            for token_id in token_ids:
                if output.add_token(token_id, 0.0, ()).finish_reason:
                    raise InvalidRequestError("The answer to go on with has already ended.")
        add = partial(self._scheduler.add, output, exempt=choice is not None)
        return self._open_handle(request_id, None, add)[0]

    def hold_back(
        self, caller: str | None, on_created: OnCreated
    ) -> tuple[GenerationHandle, GenerationChannel]:
        """Accept a request whose prompt is not known yet. `let_in` or `end_early` must follow."""
        hold_back = partial(self._scheduler.hold_back, caller)
        return self._open_handle(uuid.uuid4().hex, on_created, hold_back)

    def let_in(
        self, request: GenerationRequest, request_id: str, channel: GenerationChannel
    ) -> None:
        output = self._new_output(request_id, request)
        with self._worker.editing() as now:
            self._scheduler.add(output, channel, now, exempt=False)

    def end_early(self, channel: GenerationChannel, error: RopewayError) -> None:
        with self._worker.editing() as now:
            self._scheduler.fail(channel, error, now)

    def link_prompt_cache(self, prompt_cache_key: str, earlier_key: str) -> None:
        """All the pages are in one cache."""

    def release_prompt_cache(self, prompt_cache_key: str, cache_salt: str | None) -> None:
        if isinstance(self._scheduler, StepScheduler):
            with self._worker.editing():
                self._scheduler.cache.retention.release((prompt_cache_key, cache_salt))

    def stop_accepting(self) -> None:
        self._is_draining = True

    def drain(self, timeout_s: float | None) -> bool:
        self.stop_accepting()
        with self._worker.editing() as now:
            futures = [channel.future for channel in self._scheduler.channels]
        deadline_s = now + min(threading.TIMEOUT_MAX, inf if timeout_s is None else timeout_s)
        for future in futures:
            with suppress(CancelledError, TimeoutError):
                future.exception(deadline_s - time.monotonic())
        return all(future.done() for future in futures)

    def close(self) -> None:
        self._worker.close()

    def require_open(self) -> None:
        if not self._worker.is_alive:
            self._worker.fork_guard.check()
            raise EngineClosedError("The engine is closed.")
        if self._is_draining:
            raise EngineClosedError("The engine is shutting down, and takes no new requests.")

    def _new_output(self, request_id: str, request: GenerationRequest) -> BaseOutputProcessor:
        request = self.prepare(request)
        if isinstance(request, PoolingRequest) and self.pipeline and self.pipeline.model.pooler:
            fingerprint = self.pipeline.model.system_fingerprint()
            return PoolingOutput(request_id, request, self.pipeline.model.pooler, fingerprint)
        if self.pipeline and isinstance(request, PreparedRequest):
            return OutputProcessor(request_id, request, self.pipeline.model)
        return SerialOutputProcessor(request_id, request)

    def _open_handle(
        self,
        request_id: str,
        on_created: OnCreated,
        accept: Callable[[GenerationChannel, float], None],
    ) -> tuple[GenerationHandle, GenerationChannel]:
        channel = GenerationChannel(self._scheduler.outbox)
        handle = RequestHandle(
            request_id,
            channel,
            lambda: self.end_early(channel, RequestAbortedError("The request was aborted.")),
        )
        try:
            if on_created is not None:
                on_created(handle)
            with self._worker.editing() as now:
                self.require_open()
                accept(channel, now)
        except BaseException:
            handle.abort()  # the callback may have passed it on to someone who will wait for it
            raise
        return handle, channel
