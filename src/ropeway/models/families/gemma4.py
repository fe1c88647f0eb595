"""Gemma 4's language model. Its full layers have wider heads than its windowed ones, and its last
layers may read earlier ones' keys. Some sizes have embeddings by layer, and some experts."""

import math
from dataclasses import replace

import numpy as np

from ropeway.compute.program import Matrix, Norm, Program, Scale, Value, Weight
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder
from ropeway.models.families.experts import mixture, read_experts
from ropeway.models.families.layers import ACTIVATIONS, scaled

_DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
    "head_dim": 256,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 10_000},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1_000_000,
        },
    },
}
_UNIFIED_DEFAULTS = _DEFAULTS | {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}


def build(checkpoint: Checkpoint) -> Program:
    is_unified = "unified" in checkpoint.config.fields["model_type"]
    decoder = Decoder(checkpoint, _UNIFIED_DEFAULTS if is_unified else _DEFAULTS)
    config, program, count = decoder.config, decoder.program, len(decoder.layers)
    decoder.activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    decoder.attention_scale = 1.0
    program.logit_cap = config.number("final_logit_softcapping", 0) or None
    windows = decoder.layer_windows([(index + 1) % 6 > 0 for index in range(count)])
    windows[-1] = None  # Whatever the config says, as in transformers.
    storing_count = count - config.size("num_kv_shared_layers", 0, minimum=0)
    if {*windows[: max(storing_count, 0)]} != {*windows}:
        raise config.refusal("num_kv_shared_layers", "must leave a layer of each type unshared")

    decoder.embed(scale=math.sqrt(decoder.width))
    layer_inputs = _layer_inputs(decoder)
    angles: dict[tuple[int | None, int], Value] = {}
    last_attended: dict[int | None, Value] = {}
    for index, (layer, window) in enumerate(zip(decoder.layers, windows, strict=True)):
        decoder.head_dim, decoder.kv_head_count = _head_shape(decoder, index, window)
        if index < storing_count:
            if (kind := (window, decoder.head_dim)) not in angles:
                angles[kind] = decoder.angles(_rope_config(config, window))
            attended = last_attended[window] = _attend(decoder, layer, angles[kind], window)
        else:
            attended = _attend_over(decoder, layer, last_attended[window])
        bias, norm = _has_bias(decoder), decoder.norm(f"{layer}.post_attention_layernorm")
        decoder.write(attended, f"{layer}.self_attn.o_proj", bias=bias, norm=norm)
        is_wide = index >= storing_count and config.flag("use_double_wide_mlp", False)
        _mlp(decoder, layer, config.size("intermediate_size") * (2 if is_wide else 1))
        if layer_inputs:
            size = layer_inputs.width // count
            gate = decoder.matrix(layer, decoder.width, per_layer_input_gate=size)
            gates = program.linear(decoder.hidden, gate, activation=decoder.activation)
            program.multiply(gates, layer_inputs, index * size)
            norm = decoder.norm(f"{layer}.post_per_layer_input_norm")
            decoder.write(gates, f"{layer}.per_layer_projection", norm=norm)
        program.record(Scale(decoder.hidden, decoder.weight(f"{layer}.layer_scalar", 1)))
    return decoder.finish()


def _layer_inputs(decoder: Decoder) -> Value | None:
    """Every layer's own embedding of the token, side by side, plus a projection of the main one."""
    config, program = decoder.config, decoder.program
    if not (size := config.size("hidden_size_per_layer_input", 0, minimum=0)):
        return None
    width, row_count = (
        len(decoder.layers) * size,
        config.size("vocab_size_per_layer_input", 262_144),
    )
    if row_count < config.size("vocab_size"):
        raise config.refusal("vocab_size_per_layer_input", "must be at least vocab_size")
    table = decoder.weight("embed_tokens_per_layer.weight", row_count, width)
    inputs = program.embed(table, scale=math.sqrt(size / 2))
    module = "per_layer_model_projection"
    matrix = Matrix((decoder.weight(f"{module}.weight", width, decoder.width).of_module(module),))
    # The projection is to be divided by the root of its input's width, which the norm undoes.
    gain = scaled(decoder.weight("per_layer_projection_norm.weight", size), math.sqrt(0.5))
    norm = Norm(gain, decoder.epsilon * decoder.width)
    return program.normalize(program.linear(decoder.hidden, matrix), norm, add_to=inputs)


def _head_shape(decoder: Decoder, index: int, window: int | None) -> tuple[int, int]:
    """A layer's `head_dim` and number of KV heads, in the newer spelling or the older."""
    config = decoder.config
    shape = {name: config.size(name) for name in ("head_dim", "num_key_value_heads")}
    if "per_layer_config" in config:
        layers = config.section("per_layer_config")
        key = next((key for key in layers.fields if key == str(index).zfill(len(key))), "")
        own = layers.section(key)
        if others := sorted(own.fields.keys() - shape.keys()):
            raise own.refusal(others[0], "may not be in per_layer_config")
        shape = {name: own.size(name, usual) for name, usual in shape.items()}
    elif window is None:
        shape["head_dim"] = config.size("global_head_dim", 512)
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            shape["num_key_value_heads"] = config.size("num_global_key_value_heads")
    head_dim, kv_head_count = shape.values()
    if decoder.head_count % kv_head_count:
        rule = f"must be a multiple of layer {index}'s {kv_head_count} key heads"
        raise config.refusal("num_attention_heads", rule)
    return head_dim, kv_head_count


def _rope_config(config: Config, window: int | None) -> Config:
    kind = "sliding_attention" if window else "full_attention"
    if kind not in (nested := config.section("rope_parameters")):
        raise config.refusal("rope_parameters", f"must have a section for {kind}")
    return Config(config.path, {"rope_parameters": nested.section(kind).fields})


def _has_bias(decoder: Decoder) -> bool:
    return decoder.config.flag("attention_bias", False)


def _attend(decoder: Decoder, layer: str, angles: Value, window: int | None) -> Value:
    size, bias = decoder.head_dim, _has_bias(decoder)
    if window is None and decoder.config.flag("attention_k_eq_v", False):
        widths = {"q_proj": decoder.head_count * size, "k_proj": decoder.kv_head_count * size}
        qk = decoder.matrix(f"{layer}.self_attn", decoder.width, bias=bias, gated=False, **widths)
        qkv = Matrix(qk.weights + qk.weights[1:], qk.biases + qk.biases[1:])
    else:
        qkv = decoder.qkv(layer, bias=bias)
    return decoder.attend(
        qkv,
        decoder.norm(f"{layer}.input_layernorm"),
        angles,
        window,
        decoder.head_norms(layer),
        value_norm=Norm(Weight("ones", (size,), lambda: np.ones(size)), decoder.epsilon),
    )


def _attend_over(decoder: Decoder, layer: str, source: Value) -> Value:
    module = f"{layer}.self_attn"
    kv_shape = decoder.kv_head_count * decoder.head_dim, decoder.width
    for name, shape in ("k_proj", kv_shape), ("v_proj", kv_shape), ("k_norm", (decoder.head_dim,)):
        if f"{module}.{name}.weight" in decoder:  # Some checkpoints hold these, to no effect.
            decoder.weight(f"{module}.{name}.weight", *shape)
    matrix = decoder.matrix(module, decoder.width, bias=_has_bias(decoder), q_proj=source.width)
    queries = decoder.read(matrix, decoder.norm(f"{layer}.input_layernorm"))
    norm = decoder.norm(f"{module}.q_norm", source.width // decoder.head_count)
    return decoder.program.attention_over(source, queries, query_norm=norm)


def _mlp(decoder: Decoder, layer: str, size: int) -> None:
    program, module = decoder.program, f"{layer}.mlp"
    gate_up = decoder.matrix(module, decoder.width, gated=True, gate_proj=size, up_proj=size)
    norm = decoder.norm(f"{layer}.pre_feedforward_layernorm")
    expanded = decoder.read(gate_up, norm, decoder.activation)
    output = program.linear(expanded, decoder.matrix(module, size, down_proj=decoder.width))
    if decoder.config.flag("enable_moe_block", False):
        output = program.normalize(output, decoder.norm(f"{layer}.post_feedforward_layernorm_1"))
        norm = decoder.norm(f"{layer}.post_feedforward_layernorm_2")
        program.normalize(_experts(decoder, layer), norm, add_to=output)
    norm = decoder.norm(f"{layer}.post_feedforward_layernorm")
    program.normalize(output, norm, add_to=decoder.hidden)


def _experts(decoder: Decoder, layer: str) -> Value:
    config, width, module = decoder.config, decoder.width, f"{layer}.router"
    count, size = config.size("num_experts"), config.size("moe_intermediate_size")
    gain = scaled(decoder.weight(f"{module}.scale", width), 1 / math.sqrt(width))
    router = replace(decoder.matrix(module, width, proj=count), quantizable=False)
    scores = decoder.read(router, Norm(gain, decoder.epsilon))
    norm = decoder.norm(f"{layer}.pre_feedforward_layernorm_2")
    normed = decoder.program.normalize(decoder.hidden, norm)
    experts = read_experts(decoder, f"{layer}.experts", count, size)
    return decoder.program.record(
        replace(
            mixture(decoder, normed, scores, experts, "top_k_experts"),
            output=Value(width),
            accumulate=False,
            expert_scales=decoder.weight(f"{module}.per_expert_scale", count),
        )
    )
