"""The library's front door: submit requests to a model, and read how the engine is doing."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.executor import ModelExecutor
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.errors import InvalidRequestError, RopewayError
from ropeway.core.options import documents_keywords, typed_as
from ropeway.core.pooling import PoolingRequest, PoolingResult
from ropeway.core.priority import Priority
from ropeway.core.request import GenerationRequest
from ropeway.core.results import GenerationResult
from ropeway.engine.backend import GenerationHandle
from ropeway.engine.bulk import generate_in_bulk
from ropeway.engine.factory import LanguageExecutor, fitted, load_executors, start
from ropeway.engine.local_backend import LocalBackend
from ropeway.engine.pipeline import RequestPipeline
from ropeway.engine.pooling.inputs import prepare_embedding, prepare_reranking
from ropeway.engine.scheduling.scheduler import StepScheduler
from ropeway.engine.sequence import GenerationSequence
from ropeway.engine.settings import EngineSettings, ModelSettings
from ropeway.engine.telemetry.activity import Activity
from ropeway.engine.telemetry.stats import EngineStats, KVCacheStats
from ropeway.models.language_model import LanguageModel

_Item = TypeVar("_Item")


def _listed(texts: Iterable[_Item], method: str) -> list[_Item]:
    if isinstance(texts, str):
        raise TypeError(f"{method}() takes a list of texts, not one string.")
    return list(texts)


class InferenceEngine:
    """Serves one model to many callers, from a worker thread. Every method is thread-safe."""

    @documents_keywords(EngineSettings)
    def __init__(
        self,
        executor: ModelExecutor | LanguageExecutor,
        max_in_flight: int = EngineSettings.max_in_flight,
        *,
        speculate: str | os.PathLike[str] | LanguageExecutor = ModelSettings.speculate,
        **options: Any,
    ) -> None:
        """Start an engine on an executor. One of your own is served a request at a time.

        `speculate` is "ngram", which guesses tokens from a request's own text, or "off".
        """
        settings = EngineSettings(max_in_flight=max_in_flight, **options)
        self._settings = fitted(settings, executor, speculate)
        self._executor = executor
        self._owned = owned = ExitStack()
        self._scheduler, self._worker = start(executor, speculate, self._settings, owned.close)
        model = executor.model if isinstance(executor, StepExecutor) else None
        self._backend = LocalBackend(self._scheduler, self._worker, model)

    @classmethod
    @typed_as(ModelSettings)
    @documents_keywords(ModelSettings)
    def from_pretrained(cls, model: str | os.PathLike[str], **options: Any) -> "InferenceEngine":
        """Load a checkpoint from a Hub id or a folder, and start an engine on it."""
        settings = ModelSettings(model, **options)
        with ExitStack() as loaded:
            executor, drafter = load_executors(settings, loaded)
            engine = cls(executor, speculate=drafter, **EngineSettings.keywords_from(settings))
            engine._owned.push(loaded.pop_all())
        return engine

    def prepare(self, request: GenerationRequest) -> GenerationRequest:
        """Validate a request, and return it as it will run: token ids, defaults and seed filled in.

        `submit` does this itself. Call it first, in a thread, to keep templating and tokenizing
        off an event loop. Raises `InvalidRequestError`.
        """
        return self._backend.prepare(request)

    def submit(
        self,
        request: GenerationRequest,
        on_created: Callable[[GenerationHandle], object] | None = None,
    ) -> GenerationHandle:
        """Queue a request. `on_created`, which must not block, gets the handle before it can run.

        Raises `InvalidRequestError` or `EngineClosedError`. Any other error, a full queue's
        included, comes through the handle.
        """
        return self._backend.submit(request, on_created)

    def generate(
        self, requests: Iterable[GenerationRequest | str], *, progress: bool = True
    ) -> list[GenerationResult | RopewayError]:
        """Run any number of requests, and return each one's result or error, in their order.

        They are drawn as room frees up, and are exempt from the queue's bound and timeout. After
        Ctrl-C or an error in `requests`, the exception's `outcomes` is the list so far.
        """
        self._backend.require_open()
        submit = partial(self._backend.submit, exempt=True)
        return generate_in_bulk(requests, submit, window=2 * self.max_in_flight, progress=progress)

    def embed(
        self,
        texts: Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        priority: Priority = Priority.NORMAL,
    ) -> NDArray[np.float32]:
        """An embedder's vector for each text or list of token ids, as the rows of an array.

        A text past the model's limit raises `InvalidRequestError`, unless `truncate` cuts it.
        """
        model = self._pooling_model()
        request = prepare_embedding(
            model,
            _listed(texts, "embed"),
            prompt_name=prompt_name,
            dimensions=dimensions,
            truncate_to=model.max_model_len if truncate else None,
            priority=priority,
        )
        return self._pool(request)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        priority: Priority = Priority.NORMAL,
    ) -> NDArray[np.float32]:
        """A cross-encoder's score for each document, in their order. Higher is more relevant."""
        model = self._pooling_model()
        request = prepare_reranking(
            model,
            query,
            _listed(documents, "rerank"),
            truncate_to=model.max_model_len if truncate else None,
            priority=priority,
        )
        return self._pool(request)[:, 0]

    def _pooling_model(self) -> LanguageModel:
        if not isinstance(self._executor, StepExecutor):
            raise InvalidRequestError("A model that is served serially gives no vectors.")
        return self._executor.model

    def _pool(self, request: PoolingRequest) -> NDArray[np.float32]:
        with ExitStack() as open_handles:  # Ctrl-C aborts it.
            handle = self._backend.submit(
                request, lambda created: open_handles.callback(created.abort), exempt=True
            )
            result = handle.result()
        assert isinstance(result, PoolingResult)
        return result.vectors

    def open_sequence(self, token_ids: Iterable[int] = ()) -> GenerationSequence:
        """A context, empty or of these tokens, that each request submitted to it continues."""
        self._backend.require_open()
        return GenerationSequence(self._backend, token_ids)

    def release_prompt_cache(self, prompt_cache_key: str, cache_salt: str | None = None) -> None:
        """End the retention that requests with this key and salt have asked for so far."""
        self._backend.release_prompt_cache(prompt_cache_key, cache_salt)

    def drain(self, timeout_s: float | None = None) -> bool:
        """Refuse new requests for good, and wait for the open ones. Returns whether all ended."""
        return self._backend.drain(timeout_s)

    def close(self) -> None:
        """End every open handle with `EngineClosedError`, and stop the worker."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def model(self) -> Any:
        """The executor's model."""
        return self._executor.model

    @property
    def is_alive(self) -> bool:
        """False once the engine is closed, or its worker has died or is stuck."""
        return self._worker.is_alive

    @property
    def is_accepting(self) -> bool:
        """Whether it is alive and not draining."""
        return self._backend.is_accepting

    @property
    def activity(self) -> Activity:
        """Each request's phases, for the server's metrics, log and dashboard. Not public API."""
        return self._scheduler.activity

    @property
    def pipeline(self) -> RequestPipeline:
        """What `prepare` runs, for the server. Not public API."""
        assert self._backend.pipeline
        return self._backend.pipeline

    @property
    def backend(self) -> LocalBackend:
        """What runs prepared requests, for the server. Not public API."""
        return self._backend

    @property
    def memory_bytes(self) -> int:
        """The executor's, for the server. Not public API."""
        return self._executor.memory_bytes if isinstance(self._executor, StepExecutor) else 0

    @property
    def max_in_flight(self) -> int:
        return self._settings.max_in_flight

    @property
    def max_decode_batch(self) -> int:
        return self._settings.decode_limit

    @property
    def max_speculative_concurrency(self) -> int:
        """It can be set, to 1 or more, and holds from the next tick."""
        return self._settings.speculative_limit

    @max_speculative_concurrency.setter
    def max_speculative_concurrency(self, limit: int) -> None:
        with self._worker.editing():
            self._settings = replace(self._settings, max_speculative_concurrency=limit)
            if isinstance(self._scheduler, StepScheduler):
                self._scheduler.speculative_limit = self._settings.speculative_limit

    @property
    def admit_coalesce_ms(self) -> float:
        return self._settings.admit_coalesce_ms

    @property
    def queue_size(self) -> int:
        """Requests that are waiting, preempted ones included."""
        return len(self._scheduler.queue)

    @property
    def in_flight(self) -> int:
        return len(self._scheduler.running)

    @property
    def active_decode_count(self) -> int:
        """How many requests the last tick decoded."""
        return self._scheduler.active_decode_count

    @property
    def kv_cache_pool(self) -> KVCacheStats | None:
        """A snapshot of the pool's usage and prefix-cache counters, or None without a pool."""
        if not isinstance(self._scheduler, StepScheduler):
            return None
        with self._worker.editing():
            pool = self._scheduler.cache.stats()
        return pool if pool.total_pages else None

    @property
    def kv_free_pages(self) -> int | None:
        pool = self.kv_cache_pool
        return pool.free_pages if pool else None

    @property
    def kv_free_slots(self) -> int | None:
        """`kv_free_pages`, in tokens."""
        pool = self.kv_cache_pool
        return pool.free_pages * pool.page_tokens if pool else None

    @property
    def stats(self) -> EngineStats:
        """A snapshot of the totals: requests by outcome, tokens, preemptions and ticks."""
        with self._worker.editing():
            stats = self._scheduler.stats
            return replace(stats, requests_by_outcome=dict(stats.requests_by_outcome))

    @property
    def queue_wait_ms_total(self) -> float:
        return self._scheduler.stats.queue_wait_ms

    @property
    def prefill_ms_total(self) -> float:
        return self._scheduler.stats.prefill_ms

    @property
    def decode_ms_total(self) -> float:
        return self._scheduler.stats.decode_ms
