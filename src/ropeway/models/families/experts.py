"""A mixture of experts in place of a layer's MLP."""

from dataclasses import replace
from operator import itemgetter

from ropeway.compute.program import Activation, Experts, Matrix, Value, Weight
from ropeway.models.families.decoder import Decoder

Expert = tuple[Matrix, Matrix]
"""Its gated expansion and its contraction."""


def mix_experts(decoder: Decoder, layer: str, count: int, *, renormalize: bool) -> Value:
    """Records Qwen's routed experts, and returns the normalized input that they read."""
    program, size = decoder.program, decoder.config.size("moe_intermediate_size")
    normed = program.normalize(decoder.hidden, decoder.norm(f"{layer}.post_attention_layernorm"))
    scores = route(decoder, normed, f"{layer}.mlp.gate", count)
    experts = read_experts(decoder, f"{layer}.mlp.experts", count, size)
    program.record(replace(mixture(decoder, normed, scores, experts), renormalize=renormalize))
    return normed


def route(
    decoder: Decoder,
    value: Value,
    module: str,
    count: int,
    *,
    bias: bool = False,
    activation: Activation = "none",
) -> Value:
    """Records a router, and returns each expert's score."""
    parent, name = module.rsplit(".", 1)
    router = decoder.matrix(parent, value.width, bias=bias, gated=False, **{name: count})
    return decoder.program.linear(value, replace(router, quantizable=False), activation=activation)


def mixture(
    decoder: Decoder,
    value: Value,
    scores: Value,
    experts: list[Expert],
    active_field: str = "num_experts_per_tok",
) -> Experts:
    """The usual op, for a family to adjust and record: a softmax over the experts chosen."""
    active_count = decoder.config.size(active_field, 8)
    if active_count > len(experts):
        raise decoder.config.refusal(active_field, f"there are only {len(experts)} experts")
    expansions, contractions = zip(*experts, strict=True)
    return Experts(
        decoder.hidden,
        value,
        scores,
        expansions,
        contractions,
        decoder.activation,
        active_count,
        renormalize=True,
    )


def read_experts(
    decoder: Decoder,
    module: str,
    count: int,
    size: int,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    *,
    bias: bool = False,
) -> list[Expert]:
    """Saved each on its own under `names`, or stacked as transformers holds them."""
    if f"{module}.gate_up_proj" in decoder:
        return unstack(decoder, f"{module}.gate_up_proj", f"{module}.down_proj", count, size)
    width, (gate, up, down) = decoder.width, names
    return [
        (
            decoder.matrix(expert, width, bias=bias, gated=True, **{gate: size, up: size}),
            decoder.matrix(expert, size, bias=bias, gated=False, **{down: width}),
        )
        for expert in (f"{module}.{index}" for index in range(count))
    ]


def unstack(decoder: Decoder, gate_up: str, down: str, count: int, size: int) -> list[Expert]:
    """From two tensors, each [expert, output, input]."""
    expansions = slices(decoder.weight(gate_up, count, 2 * size, decoder.width))
    contractions = slices(decoder.weight(down, count, decoder.width, size))
    return [
        (Matrix((expansion,), gated=True), Matrix((contraction,)))
        for expansion, contraction in zip(expansions, contractions, strict=True)
    ]


def slices(stack: Weight) -> list[Weight]:
    count, *shape = stack.shape
    return [stack.derived(str(index), tuple(shape), itemgetter(index)) for index in range(count)]
