"""The architectures that Ropeway runs, by the `model_type` in their config.json."""

from collections.abc import Callable

from ropeway.compute.program import Program
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.checkpoint.refusals import refuse_unsupported_fields, refuse_unused_tensors
from ropeway.models.families import (
    gemma3,
    gpt2,
    lfm2,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)

_FAMILIES: dict[str, Callable[[Checkpoint], Program]] = {
    "gemma3": gemma3.build,
    "gemma3_text": gemma3.build,
    "gpt2": gpt2.build,
    "lfm2": lfm2.build,
    "llama": llama.build,
    "mistral": mistral.build,
    "phi3": phi3.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_5": qwen3_5.build,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_moe": qwen3_moe.build,
    "smollm3": smollm3.build,
}


def require_family(config: Config) -> None:
    config.choice("model_type", _FAMILIES)


def record_program(checkpoint: Checkpoint) -> Program:
    program = checkpoint.config.choice("model_type", _FAMILIES)(checkpoint)
    refuse_unsupported_fields(checkpoint.config)
    refuse_unused_tensors(checkpoint.path, checkpoint.unused_tensors())
    return program
