"""The architectures that Ropeway runs, by the `model_type` in their config.json."""

from importlib import import_module
from types import ModuleType

from ropeway.compute.program import Program
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.checkpoint.refusals import refuse_unsupported_fields, refuse_unused_tensors
from ropeway.models.checkpoint.sentence_transformers import read_length_limit
from ropeway.models.families import pooling

# Each names a module of this package, which has a `build(checkpoint)`.
_FAMILIES = {
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
    "gemma4": "gemma4",
    "gemma4_text": "gemma4",
    "gemma4_unified": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt2": "gpt2",
    "gpt_oss": "gpt_oss",
    "granitemoehybrid": "granite",
    "idefics3": "llama",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2_moe",
    "llama": "llama",
    "ministral": "mistral",
    "ministral3": "mistral",
    "mistral": "mistral",
    "mistral3": "mistral",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5_moe",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "qwen3_5",
    "qwen3_moe": "qwen3_moe",
    "smollm3": "smollm3",
}
_ENCODERS = {"bert": "bert", "mpnet": "mpnet", "roberta": "roberta", "xlm-roberta": "roberta"}
_FAMILIES |= _ENCODERS
# Each of these has a `read_processor(checkpoint, max_tokens)` and a `record_tower(checkpoint)`.
_VISION_HALVES = {
    "gemma3": "gemma3_vision",
    "idefics3": "idefics3_vision",
    "qwen3_5": "qwen3_5_vision",
    "qwen3_5_moe": "qwen3_5_vision",
}


def is_encoder(config: Config) -> bool:
    return str(config.fields.get("model_type")) in _ENCODERS


def require_family(config: Config) -> None:
    config.choice("model_type", _FAMILIES)


def vision_half(config: Config) -> ModuleType | None:
    name = _VISION_HALVES.get(config.fields["model_type"])
    return import_module(f"ropeway.models.families.{name}") if name else None


def record_program(checkpoint: Checkpoint) -> Program:
    family = checkpoint.config.choice("model_type", _FAMILIES)
    program: Program = import_module(f"ropeway.models.families.{family}").build(checkpoint)
    if not program.pools and (checkpoint.has_modules or is_encoder(checkpoint.config)):
        pooling.embed(checkpoint, program)
    if program.pools:
        program.max_positions = read_length_limit(checkpoint.path, program.max_positions)
    refuse_unsupported_fields(checkpoint.config)
    refuse_unused_tensors(checkpoint.path, checkpoint.unused_tensors(), pools=program.pools)
    return program
