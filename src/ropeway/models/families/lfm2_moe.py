"""LFM2 with a mixture of experts in all but its first layers. Their scores are sigmoids."""

from dataclasses import replace

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families import lfm2
from ropeway.models.families.decoder import Decoder
from ropeway.models.families.experts import mixture, read_experts, route

_DEFAULTS = lfm2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "num_experts": 32,
    "num_experts_per_tok": 4,
}


def build(checkpoint: Checkpoint) -> Program:
    return lfm2.record(Decoder(checkpoint, _DEFAULTS), _feed_forward)


def _feed_forward(decoder: Decoder, layer: str) -> None:
    config, module = decoder.config, f"{layer}.feed_forward"
    if layer in decoder.layers[: config.size("num_dense_layers", 2, minimum=0)]:
        lfm2.mlp(decoder, layer, config.size("intermediate_size"))
        return
    count, size = config.size("num_experts"), config.size("moe_intermediate_size")
    normed = decoder.program.normalize(decoder.hidden, decoder.norm(f"{layer}.ffn_norm"))
    scores = route(decoder, normed, f"{module}.gate", count, activation="sigmoid")
    experts = read_experts(decoder, f"{module}.experts", count, size, ("w1", "w3", "w2"))
    has_biases = config.flag("use_expert_bias", True)
    decoder.program.record(
        replace(
            mixture(decoder, normed, scores, experts),
            activation="silu",
            softmax=False,
            renormalize=config.flag("norm_topk_prob", True),
            selection_biases=decoder.weight(f"{module}.expert_bias", count) if has_biases else None,
            scale=config.number("routed_scaling_factor", 1),
        )
    )
