"""Granite 4: Mamba-2 layers or attention, each followed by an MLP and perhaps by experts."""

import math
from dataclasses import replace

from ropeway.compute.program import Convolution, Matrix, Norm, Program, StateSpace, Value
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder
from ropeway.models.families.experts import mixture, read_experts, route, unstack

_ATTENDS = {"mamba": False, "linear_attention": False, "attention": True, "full_attention": True}
_ROTATES = {"nope": False, "rope": True}
# The second is how transformers writes infinity now.
_NO_STEP_LIMITS = ([0, math.inf], [0, {"__float__": "Infinity"}], None)

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "shared_intermediate_size": 1024,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def build(checkpoint: Checkpoint) -> Program:
    decoder = Decoder(checkpoint, _DEFAULTS)
    config, epsilon = decoder.config, decoder.epsilon
    # Every block's output is scaled by this. So `hidden` is held divided by it, which a norm
    # undoes if its epsilon follows.
    residual_scale = config.positive("residual_multiplier", 1)
    decoder.epsilon /= residual_scale * residual_scale
    decoder.attention_scale = config.positive("attention_multiplier", 1)
    field = "layers_block_type" if "layers_block_type" in config else "layer_types"
    attends = config.choices(field, _ATTENDS, ["mamba"] * len(decoder.layers))
    rotates = config.choice("position_embedding_type", _ROTATES, "nope")

    decoder.embed(scale=config.positive("embedding_multiplier", 1) / residual_scale)
    angles = decoder.angles() if rotates and any(attends) else None
    for layer, is_attention in zip(decoder.layers, attends, strict=True):
        if is_attention:
            decoder.attention(layer, angles, bias=config.flag("attention_bias", False))
        else:
            _mamba(decoder, f"{layer}.mamba", decoder.norm(f"{layer}.input_layernorm"), epsilon)
        _mlp(decoder, layer)
    return decoder.finish(logit_scale=1 / config.positive("logits_scaling", 1))


def _mamba(decoder: Decoder, module: str, norm: Norm, epsilon: float) -> None:
    config, program = decoder.config, decoder.program
    config.refuse_unless_neutral({"mamba_n_groups": 1})
    if config.fields.get("time_step_limit") not in _NO_STEP_LIMITS:
        raise config.refusal("time_step_limit", "Ropeway supports only [0, Infinity]")
    width = config.size("mamba_expand", 2) * decoder.width
    head_count = config.size("mamba_n_heads", 128)
    if width % head_count:
        raise config.refusal("mamba_n_heads", "must divide mamba_expand * hidden_size")
    mixed_width = width + 2 * config.size("mamba_d_state", 256)
    bias, steps_start = config.flag("mamba_proj_bias", False), width + mixed_width
    stored = decoder.matrix(module, decoder.width, bias=bias, in_proj=steps_start + head_count)

    def rows(start: int, end: int) -> Matrix:
        """Part of the projection, which gives the gates, the convolution's input and the steps."""
        weights, biases = (
            tuple(whole.rows(start, end) for whole in each)
            for each in (stored.weights, stored.biases)
        )
        return Matrix(weights, biases)

    taps = decoder.weight(f"{module}.conv1d.weight", mixed_width, 1, config.size("mamba_d_conv", 4))
    has_tap_bias = config.flag("mamba_conv_bias", True)
    tap_bias = decoder.weight(f"{module}.conv1d.bias", mixed_width) if has_tap_bias else None
    mixed = decoder.read(rows(width, steps_start), norm)
    mixed = program.record(
        Convolution(Value(mixed_width), mixed, taps, tap_bias, decoder.activation)
    )
    steering = replace(rows(steps_start, steps_start + head_count), quantizable=False)
    by_head = (decoder.weight(f"{module}.{name}", head_count) for name in ("A_log", "dt_bias", "D"))
    scanned = program.record(
        StateSpace(Value(width), mixed, decoder.read(steering, norm), *by_head)
    )
    program.multiply(scanned, decoder.read(rows(0, width), norm, "silu"))
    program.linear(
        scanned,
        decoder.matrix(module, width, bias=bias, out_proj=decoder.width),
        norm=Norm(decoder.weight(f"{module}.norm.weight", width), epsilon),
        add_to=decoder.hidden,
    )


def _mlp(decoder: Decoder, layer: str) -> None:
    config, module = decoder.config, f"{layer}.shared_mlp"
    norm = decoder.norm(f"{layer}.post_attention_layernorm")
    if size := config.size("shared_intermediate_size", minimum=0):
        is_split = f"{module}.gate_proj.weight" in decoder
        widths = {"gate_proj": size, "up_proj": size} if is_split else {"input_linear": 2 * size}
        gate_up = decoder.matrix(module, decoder.width, bias=False, gated=True, **widths)
        expanded = decoder.read(gate_up, norm, decoder.activation)  # Before the experts write.
    if count := config.size("num_local_experts", 0, minimum=0 if size else 1):
        _experts(decoder, f"{layer}.block_sparse_moe", norm, count)
    if size:
        decoder.write(expanded, f"{module}.output_linear")


def _experts(decoder: Decoder, module: str, norm: Norm, count: int) -> None:
    size = decoder.config.size("intermediate_size")
    normed = decoder.program.normalize(decoder.hidden, norm)
    if (gate_up := f"{module}.input_linear.weight") in decoder:
        experts = unstack(decoder, gate_up, f"{module}.output_linear.weight", count, size)
    else:
        experts = read_experts(decoder, f"{module}.experts", count, size)
    router = "router.layer" if f"{module}.router.layer.weight" in decoder else "router"
    scores = route(decoder, normed, f"{module}.{router}", count)
    decoder.program.record(mixture(decoder, normed, scores, experts))
