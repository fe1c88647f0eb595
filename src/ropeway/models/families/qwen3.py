"""Qwen3: Llama with a norm on each query and key head."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families import qwen2
from ropeway.models.families.decoder import Decoder


def build(checkpoint: Checkpoint) -> Program:
    decoder = Decoder(checkpoint, qwen2.DEFAULTS | {"head_dim": 128})
    bias = decoder.config.flag("attention_bias", False)
    decoder.embed()
    angles = decoder.angles()
    for layer, window in zip(decoder.layers, qwen2.layer_windows(decoder), strict=True):
        decoder.attention(layer, angles, window, bias=bias, norms_heads=True)
        decoder.mlp(layer)
    return decoder.finish()
