"""Qwen3 with a mixture of experts in place of its MLPs."""

from dataclasses import replace

from ropeway.compute.program import Experts, Matrix, Program, Weight
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder

_DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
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
    decoder.embed()
    angles = decoder.angles()
    for index, layer in enumerate(decoder.layers):
        decoder.attention(layer, angles, window, bias=bias, norms_heads=True)
        if expert_count and index not in dense_indices and (index + 1) % period == 0:
            _mix_experts(decoder, layer, expert_count)
        else:
            decoder.mlp(layer)
    return decoder.finish()


def _mix_experts(decoder: Decoder, layer: str, count: int) -> None:
    config, program = decoder.config, decoder.program
    active_count = config.size("num_experts_per_tok", 8)
    if active_count > count:
        raise config.refusal("num_experts_per_tok", f"there are only {count} experts")
    normed = program.normalize(decoder.hidden, decoder.norm(f"{layer}.post_attention_layernorm"))
    router = decoder.matrix(f"{layer}.mlp", decoder.width, gate=count)
    scores = program.linear(normed, replace(router, quantizable=False))
    experts = [_expert(decoder, f"{layer}.mlp.experts", index, count) for index in range(count)]
    expansions, contractions = zip(*experts, strict=True)
    renormalize = config.flag("norm_topk_prob", False)
    program.record(
        Experts(
            decoder.hidden,
            normed,
            scores,
            expansions,
            contractions,
            decoder.activation,
            active_count,
            renormalize,
        )
    )


def _expert(decoder: Decoder, module: str, index: int, count: int) -> tuple[Matrix, Matrix]:
    """An expert's two matrices, saved on their own or stacked as transformers holds them."""
    width, size = decoder.width, decoder.config.size("moe_intermediate_size", 768)
    if f"{module}.gate_up_proj" not in decoder:
        return (
            decoder.matrix(f"{module}.{index}", width, gated=True, gate_proj=size, up_proj=size),
            decoder.matrix(f"{module}.{index}", size, down_proj=width),
        )

    def part(name: str, *shape: int) -> tuple[Weight]:
        stack = decoder.weight(f"{module}.{name}", count, *shape)
        return (stack.derived(str(index), shape, lambda tensor: tensor[index]),)

    return Matrix(part("gate_up_proj", 2 * size, width), gated=True), Matrix(
        part("down_proj", width, size)
    )
