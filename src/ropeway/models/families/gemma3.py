"""Gemma 3's language model: mostly windowed layers, with a norm on either side of each block."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder
from ropeway.models.families.layers import ACTIVATIONS

_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
    "head_dim": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def build(checkpoint: Checkpoint) -> Program:
    decoder = Decoder(checkpoint, _DEFAULTS)
    config = decoder.config
    decoder.gains_are_less_one = True
    decoder.activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    decoder.attention_scale = config.size("query_pre_attn_scalar", 256) ** -0.5
    bias = config.flag("attention_bias", False)
    period = config.size("sliding_window_pattern", 6)
    windows = decoder.layer_windows([(i + 1) % period > 0 for i in range(len(decoder.layers))])

    decoder.embed(scale=decoder.width**0.5)
    far_angles, near_angles = map(decoder.angles, _rope_configs(config))
    for layer, window in zip(decoder.layers, windows, strict=True):
        attended = decoder.attend(
            decoder.qkv(layer, bias=bias),
            decoder.norm(f"{layer}.input_layernorm"),
            near_angles if window else far_angles,
            window,
            decoder.head_norms(layer),
        )
        norm = decoder.norm(f"{layer}.post_attention_layernorm")
        decoder.write(attended, f"{layer}.self_attn.o_proj", bias=bias, norm=norm)
        norm = decoder.norm(f"{layer}.post_feedforward_layernorm")
        decoder.mlp(layer, norm="pre_feedforward_layernorm", output_norm=norm)
    return decoder.finish()


def _rope_configs(config: Config) -> tuple[Config, Config]:
    """Rotary settings for the full layers, which alone heed `rope_scaling`, and the windowed."""
    nested = config.section("rope_parameters")
    full = nested.section("full_attention").fields | config.section("rope_scaling").fields
    windowed = nested.section("sliding_attention").fields
    full_theta = config.number("rope_theta", 1_000_000)
    windowed_theta = config.number("rope_local_base_freq", 10_000)
    return (
        Config(config.path, {"rope_parameters": full, "rope_theta": full_theta}),
        Config(config.path, {"rope_parameters": windowed, "rope_theta": windowed_theta}),
    )
