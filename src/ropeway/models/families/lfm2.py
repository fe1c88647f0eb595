"""LFM2: gated short convolutions, with attention in some layers."""

from collections.abc import Callable
from functools import partial

from ropeway.compute.program import Convolution, Matrix, Norm, Program, Value
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder

_ATTENDS = {"conv": False, "full_attention": True}

DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "rope_theta": 1_000_000,
    "tie_word_embeddings": True,
}


def build(checkpoint: Checkpoint) -> Program:
    decoder = Decoder(checkpoint, DEFAULTS)
    return record(decoder, partial(mlp, size=_mlp_width(decoder.config)))


def record(decoder: Decoder, feed_forward: Callable[[Decoder, str], None]) -> Program:
    """The whole model, with `feed_forward` recording each layer's second half."""
    config, indices = decoder.config, range(len(decoder.layers))
    decoder.epsilon = config.number("norm_eps", 1e-5)
    if "tie_embedding" in config:
        config.fields["tie_word_embeddings"] = config.flag("tie_embedding", True)
    attention_indices = config.numbers("full_attn_idxs", default=list(indices))
    kinds = ["full_attention" if index in attention_indices else "conv" for index in indices]
    attends = config.choices("layer_types", _ATTENDS, kinds)

    decoder.embed()
    angles = decoder.angles() if any(attends) else None
    for layer, is_attention in zip(decoder.layers, attends, strict=True):
        norm = decoder.norm(f"{layer}.operator_norm")
        if is_attention:
            head_norms = decoder.head_norms(layer, "layernorm")
            attended = decoder.attend(decoder.qkv(layer), norm, angles, head_norms=head_norms)
            decoder.write(attended, f"{layer}.self_attn.out_proj")
        else:
            _short_convolution(decoder, f"{layer}.conv", norm)
        feed_forward(decoder, layer)
    return decoder.finish("embedding_norm")


def mlp(decoder: Decoder, layer: str, size: int) -> None:
    gate_up = decoder.matrix(f"{layer}.feed_forward", decoder.width, gated=True, w1=size, w3=size)
    expanded = decoder.read(gate_up, decoder.norm(f"{layer}.ffn_norm"), "silu")
    decoder.write(expanded, f"{layer}.feed_forward.w2")


def _mlp_width(config: Config) -> int:
    size = config.size("block_ff_dim", config.size("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return size
    step = config.size("block_multiple_of", 256)
    size = int(config.number("block_ffn_dim_multiplier", 1) * (2 * size // 3))
    return -(-size // step) * step


def _short_convolution(decoder: Decoder, module: str, norm: Norm) -> None:
    width, has_bias = decoder.width, decoder.config.flag("conv_bias", False)
    stored = decoder.matrix(module, width, bias=has_bias, in_proj=3 * width)

    def thirds(*indices: int) -> Matrix:
        """Parts of the projection, which gives the input's gate, the output's and the input."""
        weights, biases = (
            tuple(whole.rows(i * width, (i + 1) * width) for whole in each for i in indices)
            for each in (stored.weights, stored.biases)
        )
        return Matrix(weights, biases, gated=len(indices) == 2)

    taps = decoder.weight(f"{module}.conv.weight", width, 1, decoder.config.size("conv_L_cache", 3))
    bias = decoder.weight(f"{module}.conv.bias", width) if has_bias else None
    gated = decoder.read(thirds(0, 2), norm)
    mixed = decoder.program.record(Convolution(Value(width), gated, taps, bias))
    decoder.program.multiply(mixed, decoder.read(thirds(1), norm))
    decoder.write(mixed, f"{module}.out_proj", bias=has_bias)
