"""Ropeway: an inference server for models that keep state between steps.

The names in `__all__` are the public Python API. Each is imported on first use, so that a command
loads only what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ropeway.compute.executor import ModelExecutor
    from ropeway.core.constraint import Constraint
    from ropeway.core.errors import (
        AdmissionTimeoutError,
        BackpressureError,
        ContextLengthError,
        EngineClosedError,
        ExecutionError,
        InvalidRequestError,
        ModelLoadError,
        RequestAbortedError,
        RopewayError,
    )
    from ropeway.core.handle import RequestHandle
    from ropeway.core.priority import Priority, PriorityRequest
    from ropeway.core.request import GenerationRequest
    from ropeway.core.results import (
        Choice,
        GenerationResult,
        Message,
        TokenChunk,
        TokenLogprob,
        ToolCall,
        Usage,
    )
    from ropeway.engine.engine import InferenceEngine
    from ropeway.engine.sequence import GenerationSequence
    from ropeway.tensor_models.batcher import SequenceBatcher, SequenceRequest
    from ropeway.tensor_models.config.messages import ModelSequenceBatching

__all__ = [
    "AdmissionTimeoutError",
    "BackpressureError",
    "Choice",
    "Constraint",
    "ContextLengthError",
    "EngineClosedError",
    "ExecutionError",
    "GenerationRequest",
    "GenerationResult",
    "GenerationSequence",
    "InferenceEngine",
    "InvalidRequestError",
    "Message",
    "ModelExecutor",
    "ModelLoadError",
    "ModelSequenceBatching",
    "Priority",
    "PriorityRequest",
    "RequestAbortedError",
    "RequestHandle",
    "RopewayError",
    "SequenceBatcher",
    "SequenceRequest",
    "TokenChunk",
    "TokenLogprob",
    "ToolCall",
    "Usage",
]

# Searched in order, so the light modules come first.
_PUBLIC_MODULES = (
    "core.errors",
    "core.priority",
    "core.constraint",
    "core.request",
    "core.results",
    "core.handle",
    "compute.executor",
    "engine.engine",
    "tensor_models.config.messages",
    "tensor_models.batcher",
)


def __getattr__(name: str) -> object:
    if name in __all__:
        for module_name in _PUBLIC_MODULES:
            members = vars(import_module(f"{__name__}.{module_name}"))
            if name in members:
                globals()[name] = members[name]
                return members[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
