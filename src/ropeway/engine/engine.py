"""The library's front door: submit requests to a model, and read how the engine is doing."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

from ropeway.compute.executor import ModelExecutor
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.errors import RopewayError
from ropeway.core.request import GenerationRequest
from ropeway.core.results import GenerationResult
from ropeway.engine.bulk import GenerationHandle, generate_in_bulk
from ropeway.engine.factory import LanguageExecutor, fitted, load_executors, start
from ropeway.engine.local_backend import Reception
from ropeway.engine.pipeline import RequestPipeline
from ropeway.engine.scheduling.scheduler import StepScheduler
from ropeway.engine.sequence import GenerationSequence
from ropeway.engine.settings import DEFAULT_SPECULATION, EngineOptions, EngineSettings
from ropeway.engine.telemetry.activity import Activity
from ropeway.engine.telemetry.stats import EngineStats, KVCacheStats


class InferenceEngine:
    """Serves one model to many callers, from a worker thread. Every method is thread-safe.

    Args:
        executor: What runs the model. One of your own is served a request at a time.
        max_in_flight: How many requests may run at once.
        speculate: "ngram" guesses tokens from a request's own text, and "off" guesses none.
            `from_pretrained` also takes a draft model.
        max_decode_batch: How many requests one step decodes; at most, and by default, all.
        prefill_token_budget: New prompt tokens per tick. 0 is no cap. Left unset, it is chosen at
            each tick so that running streams keep flowing.
        max_queue_size: How many requests may wait (1024).
        admission_timeout_ms: How long one may wait (120,000). 0 or less is for ever.
        admit_coalesce_ms: How long an idle engine waits for a burst to gather (0).
        priority_aging_ms: The wait that raises a request one class (30,000). 0 is off.
        prefix_cache: Whether requests reuse each other's KV pages (True).
        max_speculative_concurrency: With more speculative requests than this in a tick, it guesses
            for none of them (`max_in_flight`).
        step_timeout_ms: A step that runs longer is taken to be stuck, which fails every request
            and ends the engine (300,000). 0 is never.
        state_dir: A folder in which the prefix cache lasts beyond eviction and restarts (None).
        state_dir_size: Its bound in bytes (10 GiB).
    """

    def __init__(
        self,
        executor: ModelExecutor | LanguageExecutor,
        max_in_flight: int = EngineSettings.max_in_flight,
        *,
        speculate: str | LanguageExecutor = DEFAULT_SPECULATION,
        **options: Unpack[EngineOptions],
    ) -> None:
        self._settings = fitted(EngineSettings(max_in_flight, **options), executor, speculate)
        self._executor = executor
        self._scheduler, self._worker, self._owned = start(executor, speculate, self._settings)
        model = executor.model if isinstance(executor, StepExecutor) else None
        self._reception = Reception(self._scheduler, self._worker, model)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        dtype: str = "bfloat16",
        quantize: str | None = None,
        speculate: str | os.PathLike[str] = DEFAULT_SPECULATION,
        threads: int | None = None,
        kv_cache_tokens: int | None = None,
        max_model_len: int | None = None,
        max_in_flight: int = EngineSettings.max_in_flight,
        **options: Unpack[EngineOptions],
    ) -> Self:
        """Load a checkpoint from a Hub id or a folder, and start an engine on it."""
        settings = EngineSettings(max_in_flight, **options)  # refuse a bad one before the slow part
        with ExitStack() as loaded:
            executor, drafter = load_executors(
                model,
                speculate,
                settings,
                loaded,
                device=device,
                dtype=dtype,
                quantize=quantize,
                threads=threads,
                kv_cache_tokens=kv_cache_tokens,
                max_model_len=max_model_len,
            )
            engine = cls(executor, max_in_flight, speculate=drafter, **options)
            engine._owned.append(loaded.pop_all().close)
        return engine

    def prepare(self, request: GenerationRequest) -> GenerationRequest:
        """Validate a request, and return it as it will run: token ids, defaults and seed filled in.

        `submit` does this itself. Call it first, in a thread, to keep templating and tokenizing
        off an event loop. Raises `InvalidRequestError`.
        """
        return self._reception.prepare(request)

    def submit(
        self,
        request: GenerationRequest,
        on_created: Callable[[GenerationHandle], object] | None = None,
    ) -> GenerationHandle:
        """Queue a request. `on_created`, which must not block, gets the handle before it can run.

        Raises `InvalidRequestError` or `EngineClosedError`. Any other error, a full queue's
        included, comes through the handle.
        """
        return self._reception.submit(request, on_created)

    def generate(
        self, requests: Iterable[GenerationRequest | str], *, progress: bool = True
    ) -> list[GenerationResult | RopewayError]:
        """Run any number of requests, and return each one's result or error, in their order.

        They are drawn as room frees up, and are exempt from the queue's bound and timeout. After
        Ctrl-C or an error in `requests`, the exception's `outcomes` is the list so far.
        """
        self._reception.require_open()
        submit = partial(self._reception.submit, exempt=True)
        return generate_in_bulk(requests, submit, window=2 * self.max_in_flight, progress=progress)

    def open_sequence(self, token_ids: Iterable[int] = ()) -> GenerationSequence:
        """A context, empty or of these tokens, that each request submitted to it continues."""
        self._reception.require_open()
        return GenerationSequence(self._reception, token_ids)

    def release_prompt_cache(self, prompt_cache_key: str, cache_salt: str | None = None) -> None:
        """End the retention that requests with this key and salt have asked for so far."""
        self._reception.release_prompt_cache(prompt_cache_key, cache_salt)

    def drain(self, timeout_s: float | None = None) -> bool:
        """Refuse new requests for good, and wait for the open ones. Returns whether all ended."""
        return self._reception.drain(timeout_s)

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
        return self._worker.is_alive and not self._reception.is_draining

    @property
    def activity(self) -> Activity:
        """Each request's phases, for the server's metrics, log and dashboard. Not public API."""
        return self._scheduler.activity

    @property
    def pipeline(self) -> RequestPipeline:
        """What `prepare` runs, for the server. Not public API."""
        assert self._reception.pipeline
        return self._reception.pipeline

    @property
    def reception(self) -> Reception:
        """The way in for a router that moves requests between engines. Not public API."""
        return self._reception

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
