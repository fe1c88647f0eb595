"""Mistral: Llama with one sliding window, or none, for all its layers."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}


def build(checkpoint: Checkpoint) -> Program:
    decoder = Decoder(checkpoint, _DEFAULTS)
    if "layer_types" in decoder.config:  # transformers takes such a checkpoint for a Ministral.
        windows = decoder.layer_windows([False] * len(decoder.layers))
    else:
        windows = [decoder.window()] * len(decoder.layers)
    decoder.embed()
    angles = decoder.angles()
    for layer, window in zip(decoder.layers, windows, strict=True):
        decoder.attention(layer, angles, window)
        decoder.mlp(layer)
    return decoder.finish()
