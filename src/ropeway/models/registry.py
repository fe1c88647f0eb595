"""The architectures that Ropeway runs, by the `model_type` in their config.json."""

from collections.abc import Callable

from ropeway.compute.program import Program
from ropeway.models.checkpoint import Checkpoint
from ropeway.models.config import Config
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

_FAMILIES: dict[str, Callable[[Checkpoint, int | None], Program]] = {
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


def record_program(checkpoint: Checkpoint, max_model_len: int | None = None) -> Program:
    return checkpoint.config.choice("model_type", _FAMILIES)(checkpoint, max_model_len)
