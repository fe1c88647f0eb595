"""Starts the engine of a served model in this process, within the process's memory budget."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ropeway.compute.cpu.weight_cache import cache_folder
from ropeway.core.errors import ModelLoadError
from ropeway.engine.engine import InferenceEngine
from ropeway.models.loading.description import identity_of
from ropeway.models.loading.hub import hub_cache
from ropeway.models.loading.loader import measure_fit, needed_checkpoints
from ropeway.models.loading.opening import open_checkpoint, require_local
from ropeway.models.loading.sizing import MemoryShortageError
from ropeway.serving.errors import NoRoomError
from ropeway.serving.residency import Load
from ropeway.serving.spec import ModelSpec

logger = logging.getLogger(__name__)


def start_engine(spec: ModelSpec) -> InferenceEngine:
    """Downloads what it lacks, so a request must never lead straight here."""
    engine = InferenceEngine.from_pretrained(**vars(spec.settings))
    if spec.sampling:
        engine.pipeline.model = engine.pipeline.model.with_sampling_defaults(spec.sampling)
    return engine


def start_engine_on_demand(spec: ModelSpec, order: Load) -> InferenceEngine:
    """Downloads nothing. Raises `NoRoomError` if the model would load once another had gone."""
    settings = spec.settings
    with hiding_folders(spec):
        for model, quantize in needed_checkpoints(settings.model, settings):
            require_local(model, quantize)
        if order.is_alone:
            return start_engine(spec)
        fit = measure_fit(settings.model, settings)
        if not (order.has_slot and fit.has_room):
            raise NoRoomError
        # A shorter context would cut some answers short, so other models must not decide it.
        fitted = replace(spec, settings=replace(settings, max_model_len=fit.max_model_len))
        try:
            return start_engine(fitted)
        except MemoryShortageError:
            raise NoRoomError from None


@contextmanager
def hiding_folders(spec: ModelSpec) -> Iterator[None]:
    """Clients are told why a model failed, but only the log has where its files lie."""
    try:
        yield
    except ModelLoadError as error:
        reason, settings = str(error), spec.settings
        folders = {hub_cache(), cache_folder()}
        for model, _ in needed_checkpoints(settings.model, settings):
            path = Path(model).expanduser()
            folders |= {path.parent, path.resolve().parent}
        for folder in sorted(folders, key=lambda folder: -len(folder.parts)):
            if folder.is_absolute() and folder.name:
                reason = reason.replace(f"{folder}/", "")
        if reason != str(error):
            logger.error("%s", error)
            error.args = (reason,)
        raise


def download(spec: ModelSpec) -> None:
    """Fetches a model's files, for later. A failure is logged, and its clients will be told."""
    try:
        for model, quantize in needed_checkpoints(spec.settings.model, spec.settings):
            open_checkpoint(model, quantize)
    except ModelLoadError as error:
        logger.error("The model %s cannot be loaded: %s", spec.name, error)


def pulled_specs(pattern: ModelSpec) -> list[ModelSpec]:
    """Whatever has been pulled, each with the settings of `pattern`."""
    from ropeway.models.loading.library import runnable_names

    return [pattern.for_model(name) for name in runnable_names()]


def read_identity(spec: ModelSpec) -> bytes | None:
    """The `identity` that the model will have when it is loaded. None if it cannot be."""
    model, quantize = spec.settings.model, spec.settings.quantize
    try:
        require_local(model, quantize)
        return identity_of(open_checkpoint(model, quantize))
    except ModelLoadError:
        return None
