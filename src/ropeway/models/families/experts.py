"""A mixture of experts in place of a layer's MLP."""

from dataclasses import replace

from ropeway.compute.program import Experts, Matrix, Value, Weight
from ropeway.models.families.decoder import Decoder


def mix_experts(decoder: Decoder, layer: str, count: int, *, renormalize: bool) -> Value:
    """Records a layer's routed experts, and returns the normalized input that they read."""
    config, program = decoder.config, decoder.program
    active_count = config.size("num_experts_per_tok", 8)
    if active_count > count:
        raise config.refusal("num_experts_per_tok", f"there are only {count} experts")
    normed = program.normalize(decoder.hidden, decoder.norm(f"{layer}.post_attention_layernorm"))
    router = decoder.matrix(f"{layer}.mlp", decoder.width, gate=count)
    scores = program.linear(normed, replace(router, quantizable=False))
    experts = [_expert(decoder, f"{layer}.mlp.experts", index, count) for index in range(count)]
    expansions, contractions = zip(*experts, strict=True)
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
    return normed


def _expert(decoder: Decoder, module: str, index: int, count: int) -> tuple[Matrix, Matrix]:
    """An expert's two matrices, saved on their own or stacked as transformers holds them."""
    width, size = decoder.width, decoder.config.size("moe_intermediate_size")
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
