"""Llama, and the many models saved in its layout."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint import Checkpoint
from ropeway.models.decoder import Decoder

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def build(checkpoint: Checkpoint, max_model_len: int | None) -> Program:
    decoder = Decoder(checkpoint, max_model_len, _DEFAULTS)
    decoder.embed()
    angles = decoder.angles()
    for layer in decoder.layers:
        decoder.attention(layer, angles, bias=decoder.config.flag("attention_bias", False))
        decoder.mlp(layer, bias=decoder.config.flag("mlp_bias", False))
    return decoder.finish()
