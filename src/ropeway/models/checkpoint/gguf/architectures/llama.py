"""Llama, and the dense families that differ little from it."""

from ropeway.models.checkpoint.gguf.architectures.base import Architecture, Fields


class Llama(Architecture):
    """Mistral's files say that they are this too."""

    model_type = "llama"
    interleaves_rotations = True

    def fields(self) -> Fields:
        self.settings.refuse_unless_neutral({"expert_count": 0})
        return super().fields()


class SmolLm3(Llama):
    model_type = "smollm3"


class Mistral3(Llama):
    model_type = "ministral3"

    def rope(self) -> Fields:
        settings = self.settings
        return super().rope() | {
            "beta_fast": settings.number("rope.scaling.yarn_beta_fast", 0),
            "beta_slow": settings.number("rope.scaling.yarn_beta_slow", 0),
            "mscale": 1,
            "mscale_all_dim": settings.number("rope.scaling.yarn_log_multiplier", 0),
            "llama_4_scaling_beta": settings.number("attention.temperature_scale", 0),
        }


class Phi3(Architecture):
    model_type = "phi3"
    names = Architecture.names | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
    rotates_partly = True

    def fields(self) -> Fields:
        fields, settings = super().fields(), self.settings
        return fields | {
            "sliding_window": settings.size("attention.sliding_window", 0, minimum=0) or None,
            "original_max_position_embeddings": settings.size(
                "rope.scaling.original_context_length", fields["max_position_embeddings"]
            ),
        }
