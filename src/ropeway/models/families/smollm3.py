"""SmolLM3: Llama in which some layers have no rotary positions."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder

_DEFAULTS = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2_000_000,
    "tie_word_embeddings": True,
}


def build(checkpoint: Checkpoint) -> Program:
    decoder = Decoder(checkpoint, _DEFAULTS)
    config, count = decoder.config, len(decoder.layers)
    interval = config.size("no_rope_layer_interval", 4)
    # Despite the field's name, a layer marked 1 does rotate.
    rotates = config.numbers("no_rope_layers", count, [(i + 1) % interval for i in range(count)])
    slides = config.flag("use_sliding_window", False) and "sliding_window" in config
    windows = decoder.layer_windows([slides and not each for each in rotates])
    decoder.embed()
    angles = decoder.angles()
    for layer, has_rope, window in zip(decoder.layers, rotates, windows, strict=True):
        decoder.attention(
            layer, angles if has_rope else None, window, bias=config.flag("attention_bias", False)
        )
        decoder.mlp(layer, bias=config.flag("mlp_bias", False))
    return decoder.finish()
