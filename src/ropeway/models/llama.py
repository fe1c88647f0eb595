"""Llama, and the many models saved in its layout."""

from ropeway.compute.program import Matrix, Norm, Program
from ropeway.models.checkpoint import Checkpoint
from ropeway.models.layers import ACTIVATIONS, embedding_and_head
from ropeway.models.rope import read_rope


def build(checkpoint: Checkpoint) -> Program:
    config = checkpoint.config
    width, mlp_width = config.size("hidden_size", 4096), config.size("intermediate_size", 11008)
    head_count = config.size("num_attention_heads", 32)
    kv_head_count = config.size("num_key_value_heads", head_count)
    head_dim = config.size("head_dim", width // head_count)
    if head_count % kv_head_count:
        raise config.refusal("num_key_value_heads", "must divide num_attention_heads")
    if head_dim % 2:
        raise config.refusal("head_dim", "must be even")
    query_width, kv_width = head_count * head_dim, kv_head_count * head_dim
    prefix = "model." if "model.norm.weight" in checkpoint else ""

    def norm(name: str) -> Norm:
        gain = checkpoint.weight(f"{prefix}{name}.weight", width)
        return Norm(gain, config.number("rms_norm_eps", 1e-6))

    def matrix(module: str, input_width: int, gated: bool = False, **outputs: int) -> Matrix:
        has_bias = config.flag("mlp_bias" if module.endswith("mlp") else "attention_bias", False)
        sizes = [(f"{prefix}{module}.{name}_proj", size) for name, size in outputs.items()]
        return Matrix(
            tuple(checkpoint.weight(f"{name}.weight", size, input_width) for name, size in sizes),
            tuple(checkpoint.weight(f"{name}.bias", size) for name, size in sizes if has_bias),
            gated,
        )

    program = Program(config.size("max_position_embeddings", 2048))
    table_shape = (config.size("vocab_size", 32000), width)
    embedding, head = embedding_and_head(
        checkpoint, f"{prefix}embed_tokens.weight", table_shape, tied_by_default=False
    )
    rope = read_rope(config, head_dim, program.max_positions)

    hidden = program.embed(embedding)
    angles = program.angles(rope.frequencies, rope.scale)
    for index in range(config.size("num_hidden_layers", 32)):
        layer = f"layers.{index}"
        heads = program.linear(
            hidden,
            matrix(f"{layer}.self_attn", width, q=query_width, k=kv_width, v=kv_width),
            norm=norm(f"{layer}.input_layernorm"),
        )
        attended = program.attention(
            heads,
            head_count=head_count,
            kv_head_count=kv_head_count,
            scale=head_dim**-0.5,
            angles=angles,
        )
        program.linear(attended, matrix(f"{layer}.self_attn", query_width, o=width), add_to=hidden)
        expanded = program.linear(
            hidden,
            matrix(f"{layer}.mlp", width, gated=True, gate=mlp_width, up=mlp_width),
            norm=norm(f"{layer}.post_attention_layernorm"),
            activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        )
        program.linear(expanded, matrix(f"{layer}.mlp", mlp_width, down=width), add_to=hidden)
    program.linear(hidden, Matrix((head,)), norm=norm("norm"))
    return program
