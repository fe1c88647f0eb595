"""GPT-2."""

from dataclasses import replace

from ropeway.compute.program import Matrix, Norm, Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.layers import ACTIVATIONS, embedding_and_head


def build(checkpoint: Checkpoint) -> Program:
    config = checkpoint.config
    # transformers also takes the names that other families use.
    width = config.size("hidden_size", config.size("n_embd", 768))
    head_count = config.size("num_attention_heads", config.size("n_head", 12))
    layer_count = config.size("num_hidden_layers", config.size("n_layer", 12))
    max_positions = config.size("max_position_embeddings", config.size("n_positions", 1024))
    mlp_width = config.size("n_inner", 4 * width)
    if width % head_count:
        raise config.refusal("n_head", "must divide n_embd")
    scale = (width // head_count) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    scales_by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)
    prefix = "transformer." if "transformer.ln_f.weight" in checkpoint else ""

    def norm(name: str) -> Norm:
        gain = checkpoint.weight(f"{prefix}{name}.weight", width)
        bias = checkpoint.weight(f"{prefix}{name}.bias", width)
        return Norm(gain, config.number("layer_norm_epsilon", 1e-5), bias, subtract_mean=True)

    def matrix(name: str, input_width: int, output_width: int) -> Matrix:
        if config.flag("stores_outputs_first", False):  # As a GGUF file does.
            weight = checkpoint.weight(f"{prefix}{name}.weight", output_width, input_width)
        else:
            weight = checkpoint.weight(
                f"{prefix}{name}.weight", input_width, output_width
            ).transposed()
        bias = checkpoint.weight(f"{prefix}{name}.bias", output_width)
        return Matrix((weight.of_module(name),), (bias,))

    program = Program(max_positions)
    table_shape = (config.size("vocab_size", 50257), width)
    embedding, head = embedding_and_head(
        checkpoint, f"{prefix}wte.weight", table_shape, config.flag("tie_word_embeddings", True)
    )
    # A few of the head's inputs are over 100, and multiply any rounding of its weights.
    embedding, head = (replace(weight, needs_float32=True) for weight in (embedding, head))

    hidden = program.embed(
        embedding, checkpoint.weight(f"{prefix}wpe.weight", max_positions, width)
    )
    for index in range(layer_count):
        layer = f"h.{index}"
        heads = program.linear(
            hidden, matrix(f"{layer}.attn.c_attn", width, 3 * width), norm=norm(f"{layer}.ln_1")
        )
        attended = program.attention(
            heads,
            head_count=head_count,
            kv_head_count=head_count,
            scale=scale / (index + 1) if scales_by_layer else scale,
        )
        program.linear(attended, matrix(f"{layer}.attn.c_proj", width, width), add_to=hidden)
        expanded = program.linear(
            hidden,
            matrix(f"{layer}.mlp.c_fc", width, mlp_width),
            norm=norm(f"{layer}.ln_2"),
            activation=config.choice("activation_function", ACTIVATIONS, "gelu_new"),
        )
        program.linear(expanded, matrix(f"{layer}.mlp.c_proj", mlp_width, width), add_to=hidden)
    program.linear(hidden, Matrix((head.of_module("lm_head"),)), norm=norm("ln_f"))
    return program
