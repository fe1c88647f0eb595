"""The library's front door: submit requests to a model, and read how the engine is doing."""

import logging
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, Self, Unpack

from ropeway.compute.executor import ModelExecutor
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.errors import (
    EngineClosedError,
    InvalidRequestError,
    RequestAbortedError,
    RopewayError,
)
from ropeway.core.handle import RequestHandle
from ropeway.core.request import GenerationRequest
from ropeway.core.results import GenerationResult
from ropeway.core.worker import Worker
from ropeway.generation.activity import Activity
from ropeway.generation.bulk import GenerationHandle, generate_in_bulk
from ropeway.generation.disk_tier import DiskTier
from ropeway.generation.intake import GenerationChannel
from ropeway.generation.kv_cache import KVCache
from ropeway.generation.preparation import prepare_request
from ropeway.generation.runner import TickRunner
from ropeway.generation.scheduler import StepScheduler
from ropeway.generation.sequence import GenerationSequence
from ropeway.generation.serial import SerialRunner, SerialScheduler
from ropeway.generation.settings import DEFAULT_SPECULATION, EngineOptions, EngineSettings
from ropeway.generation.stats import EngineStats, KVCacheStats
from ropeway.generation.transcript import TextTranscript, TokenTranscript
from ropeway.models.language_model import LanguageModel

if TYPE_CHECKING:
    from ropeway.storage.directory import StateDirectory

logger = logging.getLogger(__name__)

_MODELLESS_SPECULATION = ("ngram", "off")
_DRAFT_QUANTIZATION = "int4"
_NO_SPECULATION = "Speculation is off: this model's recurrent state can't take back a wrong guess."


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
        executor: ModelExecutor | StepExecutor[LanguageModel],
        max_in_flight: int = EngineSettings.max_in_flight,
        *,
        speculate: str | StepExecutor[LanguageModel] = DEFAULT_SPECULATION,
        **options: Unpack[EngineOptions],
    ) -> None:
        if not isinstance(speculate, StepExecutor) and speculate not in _MODELLESS_SPECULATION:
            raise ValueError(
                f"speculate must be ngram or off, not {speculate!r}. Only from_pretrained loads a "
                "draft model."
            )
        self._settings = EngineSettings(max_in_flight, **options)
        self._executor = executor
        self._is_draining = False
        self._owned: list[Callable[[], None]] = []
        self._scheduler: StepScheduler | SerialScheduler
        self._worker: Worker[Any, Any]
        if isinstance(executor, StepExecutor):
            self._start_batching(executor, speculate)
        else:
            self._start_serially(executor)
        # Also closes an engine that is dropped while idle, or still open at interpreter exit.
        weakref.finalize(self, self._worker.close)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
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
        from ropeway.models.loader import load_executor

        settings = EngineSettings(max_in_flight, **options)  # refuse a bad one before the slow part
        if not isinstance(speculate, str | os.PathLike):
            raise ValueError(f"speculate must be ngram, off or a model, not {speculate!r}.")
        with ExitStack() as loaded:
            if settings.state_dir is not None:  # likewise
                loaded.enter_context(_open_state_directory(settings))
            executor = load_executor(
                model,
                dtype=dtype,
                quantize=quantize,
                threads=threads,
                kv_cache_tokens=kv_cache_tokens,
                max_model_len=max_model_len,
            )
            loaded.callback(executor.close)
            if isinstance(speculate, str) and speculate in _MODELLESS_SPECULATION:
                engine = cls(executor, max_in_flight, speculate=speculate, **options)
            elif executor.state_slot_count:
                logger.warning("The draft model %s is not loaded. %s", speculate, _NO_SPECULATION)
                engine = cls(executor, max_in_flight, speculate="off", **options)
            else:
                row_count = executor.page_count // len(executor.cache_windows)
                draft = load_executor(
                    speculate,
                    quantize=_DRAFT_QUANTIZATION,
                    threads=threads,
                    kv_cache_tokens=row_count * executor.page_tokens,
                )
                loaded.callback(draft.close)
                engine = cls(executor, max_in_flight, speculate=draft, **options)
            engine._owned.append(loaded.pop_all().close)
        return engine

    def prepare(self, request: GenerationRequest) -> GenerationRequest:
        """Validate a request, and return it as it will run: token ids, defaults and seed filled in.

        `submit` does this itself. Call it first, in a thread, to keep templating and tokenizing
        off an event loop. Raises `InvalidRequestError`.
        """
        if not isinstance(request, GenerationRequest):
            raise InvalidRequestError(f"Expected a GenerationRequest, not {request!r:.40}.")
        request.validate()
        if isinstance(self._executor, StepExecutor):
            return prepare_request(request, self._executor.model)
        if request.n > 1:
            raise InvalidRequestError("n must be 1 for a model that is served serially.", "n")
        return request

    def submit(
        self,
        request: GenerationRequest,
        on_created: Callable[[GenerationHandle], object] | None = None,
    ) -> GenerationHandle:
        """Queue a request. `on_created`, which must not block, gets the handle before it can run.

        Raises `InvalidRequestError` or `EngineClosedError`. Any other error, a full queue's
        included, comes through the handle.
        """
        return self._submit(request, on_created, exempt=False)

    def generate(
        self, requests: Iterable[GenerationRequest | str], *, progress: bool = True
    ) -> list[GenerationResult | RopewayError]:
        """Run any number of requests, and return each one's result or error, in their order.

        They are drawn as room frees up, and are exempt from the queue's bound and timeout.
        """
        self._require_open()
        return generate_in_bulk(
            requests,
            lambda request: self._submit(request, None, exempt=True),
            window=2 * self.max_in_flight,
            progress=progress,
        )

    def open_sequence(self, token_ids: Iterable[int] = ()) -> GenerationSequence:
        """A context, empty or of these tokens, that each request submitted to it continues."""
        self._require_open()
        if not isinstance(self._executor, StepExecutor):
            raise InvalidRequestError("A model that is served serially has no sequences.")
        return GenerationSequence(self, token_ids)

    def release_prompt_cache(self, prompt_cache_key: str, cache_salt: str | None = None) -> None:
        """End the retention that requests with this key and salt have asked for so far."""
        if isinstance(self._scheduler, StepScheduler):
            with self._worker.editing():
                self._scheduler.cache.retention.release((prompt_cache_key, cache_salt))

    def drain(self, timeout_s: float | None = None) -> bool:
        """Refuse new requests for good, and wait for the open ones. Returns whether all ended."""
        with self._worker.editing() as now:
            self._is_draining = True
            futures = [channel.future for channel in self._scheduler.channels]
        deadline_s = now + min(threading.TIMEOUT_MAX, inf if timeout_s is None else timeout_s)
        for future in futures:
            with suppress(CancelledError, TimeoutError):
                future.exception(deadline_s - time.monotonic())
        return all(future.done() for future in futures)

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
        return self._worker.is_alive and not self._is_draining

    @property
    def activity(self) -> Activity:
        """Each request's phases, for the server's metrics, log and dashboard. Not public API."""
        return self._scheduler.activity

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

    def _start_batching(
        self, executor: StepExecutor[LanguageModel], speculate: str | StepExecutor[LanguageModel]
    ) -> None:
        settings = self._settings
        draft = speculate if isinstance(speculate, StepExecutor) else None
        if executor.state_slot_count and speculate != "off":
            logger.log(logging.WARNING if draft else logging.INFO, _NO_SPECULATION)
        with ExitStack() as opened:
            disk = None
            if settings.state_dir is not None and settings.prefix_cache:
                if executor.model.fingerprint is None:
                    raise ValueError("state_dir needs a model that has a fingerprint.")
                directory = opened.enter_context(_open_state_directory(settings))
                disk = DiskTier(directory.cache, executor.model.fingerprint(), executor)
                opened.callback(disk.close)
            cache = KVCache(
                executor,
                reuse_prefixes=settings.prefix_cache,
                is_on_disk=disk.has if disk else None,
            )
            runner = TickRunner(executor, draft, disk)
            if disk:
                opened.callback(lambda: runner.transfer(cache.transfers))
            self._owned.append(opened.pop_all().close)
        self._scheduler = StepScheduler(
            settings,
            cache,
            attention_break_even_tokens=executor.attention_break_even_tokens,
            speculates=speculate != "off",
        )
        owned = self._owned  # the worker must not refer to the engine, or it is never collected

        def clean_up() -> None:
            for close in owned:
                close()

        self._start_worker(runner.run, clean_up)
        if disk:
            disk.on_loaded = self._worker.wake

    def _start_serially(self, executor: ModelExecutor) -> None:
        if not callable(getattr(getattr(executor, "model", None), "generate", None)):
            raise TypeError("An executor needs a `model` that has a `generate(request)` method.")
        if self._settings.state_dir is not None:
            raise ValueError("state_dir holds KV pages, and a model served serially has none.")
        runner = SerialRunner(executor.model)
        self._scheduler = SerialScheduler(self._settings)
        self._start_worker(runner.advance, runner.close)

    def _start_worker(self, execute: Callable[[Any], object], clean_up: Callable[[], None]) -> None:
        self._worker = Worker(
            self._scheduler,
            execute,
            name="ropeway",
            clean_up=clean_up,
            stuck_after_s=self._settings.step_timeout_ms / 1000,
        )

    def _submit(
        self,
        request: GenerationRequest,
        on_created: Callable[[GenerationHandle], object] | None,
        *,
        exempt: bool,
    ) -> GenerationHandle:
        self._require_open()
        request_id = uuid.uuid4().hex
        transcript = self._new_transcript(request_id, request)
        add = partial(self._scheduler.add, transcript, exempt=exempt)
        return self._open_handle(request_id, on_created, add)[0]

    def _hold_back(
        self, on_created: Callable[[GenerationHandle], object] | None
    ) -> tuple[GenerationHandle, GenerationChannel]:
        """Accept a request whose prompt is not known yet. `_let_in` or `_end_early` must follow."""
        return self._open_handle(uuid.uuid4().hex, on_created, self._scheduler.hold_back)

    def _let_in(
        self, request: GenerationRequest, request_id: str, channel: GenerationChannel
    ) -> None:
        transcript = self._new_transcript(request_id, request)
        with self._worker.editing() as now:
            self._scheduler.add(transcript, channel, now, exempt=False)

    def _end_early(self, channel: GenerationChannel, error: RopewayError) -> None:
        with self._worker.editing() as now:
            self._scheduler.fail(channel, error, now)

    def _new_transcript(self, request_id: str, request: GenerationRequest) -> Any:
        """Of the kind that this engine's scheduler takes."""
        request = self.prepare(request)
        if isinstance(self._executor, StepExecutor):
            return TokenTranscript(request_id, request, self._executor.model)
        return TextTranscript(request_id, request)

    def _open_handle(
        self,
        request_id: str,
        on_created: Callable[[GenerationHandle], object] | None,
        accept: Callable[[GenerationChannel, float], None],
    ) -> tuple[GenerationHandle, GenerationChannel]:
        channel = GenerationChannel(self._scheduler.outbox)
        handle = RequestHandle(
            request_id,
            channel,
            lambda: self._end_early(channel, RequestAbortedError("The request was aborted.")),
        )
        try:
            if on_created is not None:
                on_created(handle)
            with self._worker.editing() as now:
                self._require_open()
                accept(channel, now)
        except BaseException:
            handle.abort()  # the callback may have passed it on to someone who will wait for it
            raise
        return handle, channel

    def _require_open(self) -> None:
        if not self._worker.is_alive:
            raise EngineClosedError("The engine is closed.")
        if self._is_draining:
            raise EngineClosedError("The engine is shutting down, and takes no new requests.")


def _open_state_directory(settings: EngineSettings) -> "StateDirectory":
    from ropeway.storage.directory import StateDirectory

    assert settings.state_dir is not None
    return StateDirectory.open(settings.state_dir, settings.state_dir_size)
