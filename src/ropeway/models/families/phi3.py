"""Phi-3 and Phi-4: Llama with its matrices saved stacked, partial rotation and LongRoPE."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.decoder import Decoder
from ropeway.models.families.rope import declared_rope

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def build(checkpoint: Checkpoint) -> Program:
    decoder = Decoder(checkpoint, _DEFAULTS)
    qkv_width = (decoder.head_count + 2 * decoder.kv_head_count) * decoder.head_dim
    mlp_width = decoder.config.size("intermediate_size")
    decoder.embed()
    angles = decoder.angles(_with_rope_renamed(decoder.config), partial=True)
    for layer in decoder.layers:
        qkv = decoder.matrix(f"{layer}.self_attn", decoder.width, qkv_proj=qkv_width)
        norm = decoder.norm(f"{layer}.input_layernorm")
        attended = decoder.attend(qkv, norm, angles, decoder.window())
        decoder.write(attended, f"{layer}.self_attn.o_proj")
        gate_up = decoder.matrix(
            f"{layer}.mlp", decoder.width, gated=True, gate_up_proj=2 * mlp_width
        )
        norm = decoder.norm(f"{layer}.post_attention_layernorm")
        decoder.write(decoder.read(gate_up, norm, decoder.activation), f"{layer}.mlp.down_proj")
    return decoder.finish()


def _with_rope_renamed(config: Config) -> Config:
    """The config with LongRoPE so named. Early checkpoints call it "su" or "yarn"."""
    rope = declared_rope(config).fields
    if rope.get("rope_type", rope.get("type")) not in ("su", "yarn"):
        return config
    return Config(config.path, config.fields | {"rope_scaling": rope | {"rope_type": "longrope"}})
