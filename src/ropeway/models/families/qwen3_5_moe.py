"""Qwen3.5 with routed experts, and one shared expert, in place of its MLPs."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families import qwen3_5
from ropeway.models.families.decoder import Decoder
from ropeway.models.families.experts import mix_experts, route

_DEFAULTS = {
    "vocab_size": 248_320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "num_experts": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def build(checkpoint: Checkpoint) -> Program:
    return qwen3_5.record(Decoder(checkpoint, _DEFAULTS), _experts)


def _experts(decoder: Decoder, layer: str) -> None:
    config, program, width = decoder.config, decoder.program, decoder.width
    normed = mix_experts(decoder, layer, config.size("num_experts"), renormalize=True)
    module, size = f"{layer}.mlp.shared_expert", config.size("shared_expert_intermediate_size")
    gate_up = decoder.matrix(module, width, gated=True, gate_proj=size, up_proj=size)
    expanded = program.linear(normed, gate_up, activation=decoder.activation)
    gate = route(decoder, normed, f"{module}_gate", 1, activation="sigmoid")
    decoder.write(program.multiply(expanded, gate), f"{module}.down_proj")
