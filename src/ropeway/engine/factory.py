"""Puts an engine's parts together: its executors, a scheduler, and the worker that drives it."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ropeway.compute.executor import ModelExecutor
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.priority import Priority
from ropeway.core.worker import Worker
from ropeway.engine.cache.disk_tier import DiskTier
from ropeway.engine.cache.kv_cache import KVCache
from ropeway.engine.image_encoder import ImageEncoder
from ropeway.engine.pooling.scheduler import PoolingScheduler, run_tick
from ropeway.engine.runner import TickRunner
from ropeway.engine.scheduling.base import BaseScheduler
from ropeway.engine.scheduling.masking import Masker
from ropeway.engine.scheduling.scheduler import StepScheduler
from ropeway.engine.scheduling.serial import SerialRunner, SerialScheduler
from ropeway.engine.scheduling.tick import Tick, TickOutcome
from ropeway.engine.settings import EngineSettings, ModelSettings
from ropeway.models.language_model import LanguageModel
from ropeway.models.loading.options import MODELLESS_SPECULATION

if TYPE_CHECKING:
    from ropeway.storage.directory import StateDirectory

logger = logging.getLogger(__name__)

LanguageExecutor = StepExecutor[LanguageModel]
Speculation = str | os.PathLike[str] | LanguageExecutor

# Guesses keep an executor from running ahead, which gains more once there are many streams.
_MOST_GUESSING_WHEN_RUNNING_AHEAD = 8


def load_executors(
    settings: ModelSettings, loaded: ExitStack
) -> tuple[LanguageExecutor, Speculation]:
    """The model's executor, and what guesses for it. `loaded` is to close them."""
    from ropeway.models.loading.loader import load_draft, load_executor

    if settings.state_dir is not None:  # refuse a bad one before the slow part
        loaded.enter_context(_open_state_directory(settings))
    executor = load_executor(settings.model, settings)
    loaded.callback(executor.close)
    if settings.state_dir is not None and executor.model.identity:
        executor.model.identity()  # raises if there is none
    if not settings.draft_model:
        return executor, settings.speculate
    if executor.model.pooler:  # It generates nothing, though another model of its server may.
        return executor, "off"
    draft = load_draft(executor, settings)
    loaded.callback(draft.close)
    return executor, draft


def fitted(
    settings: EngineSettings, executor: ModelExecutor | LanguageExecutor, speculate: object
) -> EngineSettings:
    """With the defaults that depend on the executor."""
    runs_ahead = isinstance(executor, StepExecutor) and executor.runs_ahead
    if runs_ahead and speculate == "ngram" and settings.max_speculative_concurrency is None:
        limit = min(settings.max_in_flight, _MOST_GUESSING_WHEN_RUNNING_AHEAD)
        return replace(settings, max_speculative_concurrency=limit)
    return settings


def start(
    executor: ModelExecutor | LanguageExecutor,
    speculate: Speculation,
    settings: EngineSettings,
    on_stopped: Callable[[], None],
) -> tuple[BaseScheduler[Any, Any], Worker[Any, Any]]:
    """Neither result may refer to the engine, or one that is dropped would never be collected."""
    if not isinstance(speculate, StepExecutor) and speculate not in MODELLESS_SPECULATION:
        raise ValueError(
            f"speculate must be ngram or off, not {speculate!r}. Only from_pretrained loads a "
            "draft model."
        )

    def wake() -> None:  # only work that the worker has started calls this
        worker.wake()

    with ExitStack() as opened:
        opened.callback(on_stopped)
        scheduler, execute = (
            _batching(executor, speculate, settings, opened, wake)
            if isinstance(executor, StepExecutor)
            else _serial(executor, settings, opened)
        )
        worker: Worker[Any, Any] = Worker(
            scheduler,
            execute,
            name="ropeway",
            clean_up=opened.pop_all().close,
            stuck_after_s=settings.step_timeout_ms / 1000,
        )
    return scheduler, worker


def _batching(
    executor: LanguageExecutor,
    speculate: Speculation,
    settings: EngineSettings,
    opened: ExitStack,
    wake: Callable[[], None],
) -> tuple[StepScheduler | PoolingScheduler, Callable[[Any], object]]:
    if executor.model.pooler:
        return PoolingScheduler(settings, executor), partial(run_tick, executor)
    draft = speculate if isinstance(speculate, StepExecutor) else None
    disk = None
    if settings.state_dir is not None and settings.prefix_cache:
        if executor.model.fingerprint is None:
            raise ValueError("state_dir needs a model that has a fingerprint.")
        directory = opened.enter_context(_open_state_directory(settings))
        disk = DiskTier(directory.pages, executor.model.fingerprint(), executor, wake)
        opened.callback(disk.close)
    cache = KVCache(
        executor, reuse_prefixes=settings.prefix_cache, is_on_disk=disk.has if disk else None
    )
    masker = Masker(wake)
    opened.callback(masker.close)
    images = None
    if executor.tower:
        images = ImageEncoder(executor, wake, shares=settings.prefix_cache)
        opened.callback(images.close)
    runner = TickRunner(executor, masker, draft, disk, images=images)
    if disk:
        opened.callback(lambda: runner.transfer(cache.transfers))

    def run_in_turn(tick: Tick) -> TickOutcome:
        reqs = [*tick.reqs, tick.encoding[0]] if tick.encoding else tick.reqs
        with executor.turn(max([req.priority for req in reqs], default=Priority.NORMAL)):
            return runner.run(tick)

    return StepScheduler(settings, cache, executor, speculates=speculate != "off"), run_in_turn


def _serial(
    executor: ModelExecutor, settings: EngineSettings, opened: ExitStack
) -> tuple[SerialScheduler, Callable[[Any], object]]:
    if not callable(getattr(getattr(executor, "model", None), "generate", None)):
        raise TypeError("An executor needs a `model` that has a `generate(request)` method.")
    if settings.state_dir is not None:
        raise ValueError("state_dir holds KV pages, and a model served serially has none.")
    runner = SerialRunner(executor.model)
    opened.callback(runner.close)
    return SerialScheduler(settings), runner.advance


def _open_state_directory(settings: EngineSettings) -> "StateDirectory":
    from ropeway.storage.directory import StateDirectory

    assert settings.state_dir is not None
    return StateDirectory.open(settings.state_dir, settings.state_dir_size)
