"""Starts the engine of a served model in this process, within the process's memory budget."""

import logging
from dataclasses import replace

from ropeway.core.errors import ModelLoadError
from ropeway.engine.engine import InferenceEngine
from ropeway.models.loading.description import identity_of
from ropeway.models.loading.library import runnable_names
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
        model = engine.pipeline.model
        published = model.generation_defaults
        defaults = replace(published, sampling={**published.sampling, **spec.sampling})
        engine.pipeline.model = replace(model, generation_defaults=defaults)
    return engine


def start_engine_on_demand(spec: ModelSpec, order: Load) -> InferenceEngine:
    """Downloads nothing. Raises `NoRoomError` if the model would load once another had gone."""
    settings = spec.settings
    for model, quantize in needed_checkpoints(settings.model, settings):
        require_local(model, quantize)
    if order.is_alone:
        return start_engine(spec)
    fit = measure_fit(settings.model, settings)
    if not (order.has_slot and fit.has_room):
        raise NoRoomError
    # A shorter context would cut some answers short, so other models must not decide it.
    spec = replace(spec, settings=replace(settings, max_model_len=fit.max_model_len))
    try:
        return start_engine(spec)
    except MemoryShortageError:
        raise NoRoomError from None


def download(spec: ModelSpec) -> None:
    """Fetches a model's files, for later. A failure is logged, and its clients will be told."""
    try:
        for model, quantize in needed_checkpoints(spec.settings.model, spec.settings):
            open_checkpoint(model, quantize)
    except ModelLoadError as error:
        logger.error("The model %s cannot be loaded: %s", spec.name, error)


def pulled_specs(pattern: ModelSpec) -> list[ModelSpec]:
    """Whatever has been pulled, each with the settings of `pattern`."""
    return [pattern.for_model(name) for name in runnable_names()]


def read_identity(spec: ModelSpec) -> bytes | None:
    """The `identity` that the model will have when it is loaded. None if it cannot be."""
    model, quantize = spec.settings.model, spec.settings.quantize
    try:
        require_local(model, quantize)
        return identity_of(open_checkpoint(model, quantize))()
    except ModelLoadError:
        return None
