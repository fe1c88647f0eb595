"""GPT-2 and gpt-oss."""

from ropeway.models.checkpoint.gguf.architectures.base import Architecture, Fields


class Gpt2(Architecture):
    model_type = "gpt2"
    names = Architecture.names | {
        "wte": "token_embd",
        "wpe": "position_embd",
        "ln_f": "output_norm",
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }

    def fields(self) -> Fields:
        return {
            "model_type": self.model_type,
            "vocab_size": self.stored("token_embd.weight").shape[0],
            "n_embd": self.width,
            "n_head": self.head_count,
            "n_layer": self.layer_count,
            "n_inner": self.settings.size("feed_forward_length"),
            "n_positions": self.settings.size("context_length"),
            "layer_norm_epsilon": self.settings.number("attention.layer_norm_epsilon"),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "stores_outputs_first": True,  # Blocks cannot be transposed.
        }


class GptOss(Architecture):
    model_type = "gpt_oss"
    names = Architecture.names | {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
    }

    def fields(self) -> Fields:
        settings = self.settings
        settings.refuse_unless_neutral({"attention.sliding_window_pattern": 2})
        return super().fields() | {
            "num_local_experts": settings.size("expert_count"),
            "num_experts_per_tok": settings.size("expert_used_count"),
            "intermediate_size": settings.size("expert_feed_forward_length"),
            "sliding_window": settings.size("attention.sliding_window"),
        }

    def rope(self) -> Fields:
        """No key says that the model was trained without rounding the ends of YaRN's ramp."""
        return super().rope() | {"truncate": False}
