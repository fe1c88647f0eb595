"""Qwen3 with a mixture of experts in place of its MLPs."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder
from ropeway.models.families.experts import mix_experts

_DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
}


def build(checkpoint: Checkpoint) -> Program:
    decoder = Decoder(checkpoint, _DEFAULTS)
    config = decoder.config
    window = decoder.window() if config.flag("use_sliding_window", False) else None
    bias = config.flag("attention_bias", False)
    expert_count = config.size(
        "num_experts", config.size("num_local_experts", 128, minimum=0), minimum=0
    )
    dense_indices = config.numbers("mlp_only_layers", default=[])
    period = config.size("decoder_sparse_step", 1)
    renormalize = config.flag("norm_topk_prob", False)
    decoder.embed()
    angles = decoder.angles()
    for index, layer in enumerate(decoder.layers):
        decoder.attention(layer, angles, window, bias=bias, norms_heads=True)
        if expert_count and index not in dense_indices and (index + 1) % period == 0:
            mix_experts(decoder, layer, expert_count, renormalize=renormalize)
        else:
            decoder.mlp(layer)
    return decoder.finish()
