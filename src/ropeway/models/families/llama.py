"""Llama, and the many models saved in its layout."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def build(checkpoint: Checkpoint) -> Program:
    decoder = Decoder(checkpoint, _DEFAULTS)
    if "text_config" in checkpoint.config:  # Idefics3 may wrap a decoder of any family.
        decoder.config.refuse_unless_neutral({"model_type": "llama"})
    # A model that was converted from another family may have kept its window.
    slides = "sliding_window" in decoder.config and decoder.config.flag("use_sliding_window", True)
    windows = decoder.layer_windows([slides] * len(decoder.layers))
    decoder.embed()
    angles = decoder.angles()
    for layer, window in zip(decoder.layers, windows, strict=True):
        decoder.attention(layer, angles, window, bias=decoder.config.flag("attention_bias", False))
        decoder.mlp(layer, bias=decoder.config.flag("mlp_bias", False))
    return decoder.finish()
