"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder

DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def build(checkpoint: Checkpoint) -> Program:
    decoder = Decoder(checkpoint, DEFAULTS)
    decoder.embed()
    angles = decoder.angles()
    for layer, window in zip(decoder.layers, layer_windows(decoder), strict=True):
        norm = decoder.norm(f"{layer}.input_layernorm")
        attended = decoder.attend(decoder.qkv(layer, bias=True), norm, angles, window)
        decoder.write(attended, f"{layer}.self_attn.o_proj")
        decoder.mlp(layer)
    return decoder.finish()


def layer_windows(decoder: Decoder) -> list[int | None]:
    """Each layer's window. If they are turned on, layers from `max_window_layers` up have one."""
    slides = decoder.config.flag("use_sliding_window", False) and "sliding_window" in decoder.config
    first = decoder.config.size("max_window_layers", 28, minimum=0)
    return decoder.layer_windows(
        [slides and index >= first for index in range(len(decoder.layers))]
    )
