"""LFM2, dense and with experts."""

from ropeway.models.checkpoint.gguf.architectures.base import Architecture, Fields

_SIGMOID = 2
_MLP_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}


class Lfm2(Architecture):
    model_type = "lfm2"
    names = Architecture.names | {
        "model.embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
        **{f"feed_forward.{w}": f"ffn_{part}" for w, part in _MLP_PARTS.items()},
        **{f"feed_forward.experts.*.{w}": f"ffn_{part}_exps" for w, part in _MLP_PARTS.items()},
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
    }

    def fields(self) -> Fields:
        self.settings.refuse_unless_neutral({"attention.sliding_window": 0})
        fields = super().fields()
        return fields | {
            "norm_eps": fields["rms_norm_eps"],
            "layer_types": ["full_attention" if each else "conv" for each in self.kv_head_counts],
            "conv_L_cache": self.settings.size("shortconv.l_cache"),
            "conv_bias": any(name.endswith(".shortconv.conv.bias") for name in self.tensors),
            "block_auto_adjust_ff_dim": False,
        }


class Lfm2Moe(Lfm2):
    model_type = "lfm2_moe"

    def fields(self) -> Fields:
        settings = self.settings
        settings.refuse_unless_neutral({"expert_gating_func": _SIGMOID, "expert_weights_scale": 0})
        dense_count = settings.size("leading_dense_block_count", 0, minimum=0)
        return super().fields() | self.expert_fields() | {"num_dense_layers": dense_count}
