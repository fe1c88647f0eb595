"""Mistral and Ministral: Llama with a sliding window in all layers, in some, or in none."""

from typing import Any

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder

_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
_MINISTRAL3_DEFAULTS = _DEFAULTS | {
    "vocab_size": 131_072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1_000_000,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "attention_factor": 1,
        "llama_4_scaling_beta": 0.1,
    },
}
_DEFAULTS_OF_TYPE = {
    "mistral": _DEFAULTS,
    "ministral": _DEFAULTS,
    "ministral3": _MINISTRAL3_DEFAULTS,
}


def build(checkpoint: Checkpoint) -> Program:
    defaults = checkpoint.config.text_half().choice("model_type", _DEFAULTS_OF_TYPE, "mistral")
    decoder = Decoder(checkpoint, defaults)
    if checkpoint.config.fields["model_type"] == "mistral3":  # Its wrapper decides this.
        is_tied = checkpoint.config.flag("tie_word_embeddings", True)
        decoder.config.fields["tie_word_embeddings"] = is_tied
    if "layer_types" in decoder.config:
        windows = decoder.layer_windows([False] * len(decoder.layers))
    else:
        windows = [decoder.window()] * len(decoder.layers)
    decoder.embed()
    angles = decoder.angles()
    for layer, window in zip(decoder.layers, windows, strict=True):
        decoder.attention(layer, angles, window)
        decoder.mlp(layer)
    return decoder.finish()
