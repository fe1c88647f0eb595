"""The architectures that Ropeway runs, by the `model_type` in their config.json."""

from importlib import import_module

from ropeway.compute.program import Program
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.checkpoint.refusals import refuse_unsupported_fields, refuse_unused_tensors

# Each names a module of this package, which has a `build(checkpoint)`.
_FAMILIES = {
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
    "gpt2": "gpt2",
    "lfm2": "lfm2",
    "llama": "llama",
    "mistral": "mistral",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5": "qwen3_5",
    "qwen3_5_text": "qwen3_5",
    "qwen3_moe": "qwen3_moe",
    "smollm3": "smollm3",
}


def require_family(config: Config) -> None:
    config.choice("model_type", _FAMILIES)


def record_program(checkpoint: Checkpoint) -> Program:
    family = checkpoint.config.choice("model_type", _FAMILIES)
    program: Program = import_module(f"ropeway.models.families.{family}").build(checkpoint)
    refuse_unsupported_fields(checkpoint.config)
    refuse_unused_tensors(checkpoint.path, checkpoint.unused_tensors())
    return program
