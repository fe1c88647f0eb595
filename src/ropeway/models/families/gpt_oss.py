"""gpt-oss: attention with sinks, windowed in every other layer, and experts that have biases."""

from dataclasses import replace

from ropeway.compute.program import ClampedGate, Matrix, Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder
from ropeway.models.families.experts import Expert, mixture, read_experts, route, slices

_DEFAULTS = {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 4,
    "rope_theta": 150_000,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def build(checkpoint: Checkpoint) -> Program:
    decoder = Decoder(checkpoint, _DEFAULTS)
    config, program = decoder.config, decoder.program
    bias = config.flag("attention_bias", True)
    windows = decoder.layer_windows([index % 2 == 0 for index in range(len(decoder.layers))])
    count = config.size("num_local_experts", config.size("num_experts", 128))
    gate = ClampedGate(config.positive("swiglu_limit", 7), config.positive("swiglu_alpha", 1.702))

    decoder.embed()
    angles = decoder.angles()
    for layer, window in zip(decoder.layers, windows, strict=True):
        attended = decoder.attend(
            decoder.qkv(layer, bias=bias),
            decoder.norm(f"{layer}.input_layernorm"),
            angles,
            window,
            sinks=decoder.weight(f"{layer}.self_attn.sinks", decoder.head_count),
        )
        decoder.write(attended, f"{layer}.self_attn.o_proj", bias=bias)
        normed = program.normalize(
            decoder.hidden, decoder.norm(f"{layer}.post_attention_layernorm")
        )
        scores = route(decoder, normed, f"{layer}.mlp.router", count, bias=True)
        experts = _experts(decoder, f"{layer}.mlp.experts", count)
        program.record(replace(mixture(decoder, normed, scores, experts), clamped_gate=gate))
    return decoder.finish()


def _experts(decoder: Decoder, module: str, count: int) -> list[Expert]:
    width, size = decoder.width, decoder.config.size("intermediate_size")
    if f"{module}.gate_up_proj_bias" not in decoder:
        return read_experts(decoder, module, count, size, bias=True)

    def matrices(name: str, input_width: int, rows: list[int], *, gated: bool) -> list[Matrix]:
        if f"{name}_blocks" in decoder:
            weights = decoder.mxfp4_weights(name, count, len(rows), input_width)
        else:
            stack = decoder.weight(name, count, input_width, len(rows))
            weights = [weight.transposed() for weight in slices(stack)]
        biases = slices(decoder.weight(f"{name}_bias", count, len(rows)))
        return [
            Matrix((weight.picked("rows", rows),), (bias.picked("rows", rows),), gated)
            for weight, bias in zip(weights, biases, strict=True)
        ]

    gates_first = [*range(0, 2 * size, 2), *range(1, 2 * size, 2)]  # They are stored by turns.
    expansions = matrices(f"{module}.gate_up_proj", width, gates_first, gated=True)
    contractions = matrices(f"{module}.down_proj", size, list(range(width)), gated=False)
    return list(zip(expansions, contractions, strict=True))
