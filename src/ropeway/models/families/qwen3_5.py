"""Qwen3.5's language model: Gated DeltaNet layers, and gated attention in every few."""

from collections.abc import Callable
from dataclasses import replace

from ropeway.compute.program import (
    Angles,
    Convolution,
    DeltaRule,
    Matrix,
    Norm,
    Program,
    Value,
    Weight,
)
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder
from ropeway.models.families.rope import declared_rope

_ATTENDS = {"linear_attention": False, "full_attention": True}

_DEFAULTS = {
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
}


def build(checkpoint: Checkpoint) -> Program:
    return record(Decoder(checkpoint, _DEFAULTS), Decoder.mlp)


def record(decoder: Decoder, mlp: Callable[[Decoder, str], None]) -> Program:
    """The whole model, with `mlp` recording each layer's second half."""
    decoder.gains_are_less_one = True
    period = decoder.config.size("full_attention_interval", 4)
    kinds = [
        "linear_attention" if (i + 1) % period else "full_attention"
        for i in range(len(decoder.layers))
    ]
    attends = decoder.config.choices("layer_types", _ATTENDS, kinds)
    decoder.embed()
    angles = _grid_angles(decoder)
    for layer, is_attention in zip(decoder.layers, attends, strict=True):
        norm = decoder.norm(f"{layer}.input_layernorm")
        if is_attention:
            _gated_attention(decoder, layer, norm, angles)
        else:
            _delta_net(decoder, f"{layer}.linear_attn", norm)
        mlp(decoder, layer)
    return decoder.finish()


def _grid_angles(decoder: Decoder) -> Value:
    """Frequencies follow time, row and column by turns. In text all three are the position."""
    angles, ops = decoder.angles(partial=True), decoder.program.ops
    counts = declared_rope(decoder.config).numbers("mrope_section", 3, [11, 11, 10])
    axes = (i % 3 if i // 3 < counts[i % 3] else 0 for i in range(angles.width // 2))
    assert isinstance(ops[-1], Angles)
    ops[-1] = replace(ops[-1], axes=tuple(axes))
    return angles


def _gated_attention(decoder: Decoder, layer: str, norm: Norm, angles: Value) -> None:
    bias, query_width = (
        decoder.config.flag("attention_bias", False),
        decoder.head_count * decoder.head_dim,
    )
    stored = decoder.qkv(layer, bias=bias, query_width=2 * query_width)

    def half(index: int, weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
        """Half of the query's projection, which has each head's query and then its gate."""
        rows = [row for row in range(2 * query_width) if row // decoder.head_dim % 2 == index]
        return tuple(weight.picked(f"half{index}", rows) for weight in weights[:1])

    qkv = Matrix(
        half(0, stored.weights) + stored.weights[1:], half(0, stored.biases) + stored.biases[1:]
    )
    attended = decoder.attend(qkv, norm, angles, head_norms=decoder.head_norms(layer))
    gates = decoder.read(Matrix(half(1, stored.weights), half(1, stored.biases)), norm, "sigmoid")
    decoder.write(decoder.program.multiply(attended, gates), f"{layer}.self_attn.o_proj", bias=bias)


def _delta_net(decoder: Decoder, module: str, norm: Norm) -> None:
    config, program, width = decoder.config, decoder.program, decoder.width
    key_head_count = config.size("linear_num_key_heads", 16)
    head_count = config.size("linear_num_value_heads", 32)
    if head_count % key_head_count:
        raise config.refusal("linear_num_key_heads", "must divide linear_num_value_heads")
    key_dim = config.size("linear_key_head_dim", 128)
    value_dim = config.size("linear_value_head_dim", 128)
    value_width = head_count * value_dim
    qkv_width = 2 * key_head_count * key_dim + value_width

    taps = decoder.weight(
        f"{module}.conv1d.weight", qkv_width, 1, config.size("linear_conv_kernel_dim", 4)
    )
    heads = decoder.read(decoder.matrix(module, width, in_proj_qkv=qkv_width), norm)
    heads = program.record(Convolution(Value(qkv_width), heads, taps, None, decoder.activation))
    steering = decoder.matrix(module, width, in_proj_b=head_count, in_proj_a=head_count)
    recalled = program.record(
        DeltaRule(
            Value(value_width),
            heads,
            decoder.read(replace(steering, quantizable=False), norm),
            key_head_count,
            key_dim,
            log_decay_rates=decoder.weight(f"{module}.A_log", head_count),
            step_biases=decoder.weight(f"{module}.dt_bias", head_count),
        )
    )
    gain = decoder.weight(f"{module}.norm.weight", value_dim)  # This one is not stored less one.
    normed = program.normalize(recalled, Norm(gain, decoder.epsilon))
    gates = decoder.read(decoder.matrix(module, width, in_proj_z=value_width), norm, "silu")
    decoder.write(program.multiply(normed, gates), f"{module}.out_proj")
