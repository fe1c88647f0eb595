"""GGUF's names for tensors and settings, and those of transformers."""

import re
from collections.abc import Mapping
from typing import Any

from ropeway.core.errors import ModelLoadError
from ropeway.core.sampling import SAMPLING_FIELDS
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.gguf.container import Tensor

ARCHITECTURES = {name: name for name in ("llama", "qwen2", "qwen3")}
ROPE_DIVISORS = "rope_freqs.weight"

_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_ROPE_TYPES = {"none": "default", "linear": "linear", "yarn": "yarn"}
_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}  # if not the name


def original_name(tensor: Tensor) -> str:
    """A tensor's name in transformers. One that no family reads is refused, not ignored."""
    if match := _TENSOR_NAME.fullmatch(tensor.name):
        layer, module, kind = match.groups()
        if layer is None and module in _MODULES:
            return f"{_MODULES[module]}.{kind}"
        if layer is not None and module in _LAYER_MODULES:
            return f"model.layers.{layer}.{_LAYER_MODULES[module]}.{kind}"
    raise ModelLoadError(
        f"{tensor.path} has the tensor {tensor.name}, which is not supported. GGUF files must hold "
        f"plain, dense models of these architectures: {', '.join(ARCHITECTURES)}."
    )


def model_fields(metadata: Config, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """What config.json would have said."""
    family = metadata.choice("general.architecture", ARCHITECTURES)
    if "token_embd.weight" not in tensors:
        raise ModelLoadError(f"{metadata.path} lacks the tensor token_embd.weight.")
    metadata.refuse_unless_neutral(
        {f"{family}.attention.causal": True, "prism.hadamard.version": None}
    )
    width = metadata.size(f"{family}.embedding_length")
    head_count = metadata.size(f"{family}.attention.head_count")
    head_dim = metadata.size(f"{family}.attention.key_length", width // head_count)
    for name in (f"{family}.attention.value_length", f"{family}.rope.dimension_count"):
        if metadata.size(name, head_dim) != head_dim or head_dim % 2:
            raise metadata.refusal(name, f"must be even, and equal a head's {head_dim} dimensions")
    return {
        "model_type": family,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": metadata.size(f"{family}.feed_forward_length"),
        "num_hidden_layers": metadata.size(f"{family}.block_count"),
        "num_attention_heads": head_count,
        "num_key_value_heads": metadata.size(f"{family}.attention.head_count_kv", head_count),
        "head_dim": head_dim,
        "max_position_embeddings": metadata.size(f"{family}.context_length"),
        "rms_norm_eps": metadata.number(f"{family}.attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope_fields(metadata, f"{family}.rope"),
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
    }


def divide_frequencies(config: Config, divisors: list[float]) -> None:
    """Express Llama 3's scaling, which comes as a divisor for each frequency, as LongRoPE."""
    rope = config.section("rope_parameters")
    if rope.fields["rope_type"] != "default":
        raise rope.refusal("rope_type", f"a file with {ROPE_DIVISORS} can have no other scaling")
    rope.fields.update(
        rope_type="longrope", short_factor=divisors, long_factor=divisors, attention_factor=1
    )


def sampling_fields(metadata: Config) -> dict[str, Any]:
    """What generation_config.json would have said. Rounding turns a float32 back into 0.7."""
    neutral = {"mirostat": 0, "xtc_probability": 0}
    if metadata.number("general.sampling.penalty_repeat", 1) != 1:
        neutral["penalty_last_n"] = -1  # The whole text.
    metadata.refuse_unless_neutral({f"general.sampling.{key}": neutral[key] for key in neutral})
    return {"suppress_tokens": metadata.fields.get("tokenizer.ggml.suppress_tokens")} | {
        name: round(value, 6) if isinstance(value, float) else value
        for name in SAMPLING_FIELDS
        if (value := metadata.fields.get(f"general.sampling.{_SAMPLING_KEYS.get(name, name)}"))
        is not None
    }


def _rope_fields(metadata: Config, prefix: str) -> dict[str, Any]:
    """As llama.cpp reads them. For these architectures it heeds none of the `yarn_*` keys that its
    converter writes, and takes a factor or a length of 0 for none."""
    older_factor = metadata.number(f"{prefix}.scale_linear", 0)
    fields = {
        "rope_type": metadata.choice(f"{prefix}.scaling.type", _ROPE_TYPES, "linear"),
        "rope_theta": metadata.number(f"{prefix}.freq_base", 10_000),
        "factor": metadata.number(f"{prefix}.scaling.factor", older_factor) or 1,
        "attn_factor": metadata.positive(f"{prefix}.scaling.attn_factor", 1),
    }
    if fields["factor"] == 1:
        fields["rope_type"] = "default"
    if length := metadata.size(f"{prefix}.scaling.original_context_length", 0, minimum=0):
        fields["original_max_position_embeddings"] = length
    return fields
