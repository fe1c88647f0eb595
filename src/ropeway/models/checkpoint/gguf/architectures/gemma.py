"""Gemma 3 and Gemma 4."""

from ropeway.compute.program import Weight
from ropeway.models.checkpoint.gguf.architectures.base import (
    Architecture,
    Fields,
    less_one,
    mlp_names,
)

_LAYERS_OF_27B = 62
_STILL = 1e20  # A divisor over this stands for a pair of dimensions that does not rotate.


class _Gemma(Architecture):
    names = Architecture.names | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def fields(self) -> Fields:
        fields, settings = super().fields(), self.settings
        windowed = {
            "rope_type": "default",
            "rope_theta": settings.number("rope.freq_base_swa", 1e4),
        }
        return fields | {
            "rope_parameters": {
                "full_attention": fields["rope_parameters"],
                "sliding_attention": windowed,
            },
            "final_logit_softcapping": settings.number("final_logit_softcapping", 0) or None,
        }


class Gemma3(_Gemma):
    model_type = "gemma3_text"

    def fields(self) -> Fields:
        window = self.settings.size("attention.sliding_window", 0, minimum=0)
        period = self.settings.size("attention.sliding_window_pattern", 6) if window else 1
        # No key has the scale of scores, so llama.cpp knows by its depth the size that differs.
        is_27b = self.layer_count == _LAYERS_OF_27B
        return super().fields() | {
            "sliding_window": window or None,
            "sliding_window_pattern": period,
            "query_pre_attn_scalar": self.width // self.head_count if is_27b else self.head_dim,
        }

    def restore(self, name: str, weight: Weight) -> Weight:
        return less_one(weight) if name.endswith("norm.weight") else weight


class Gemma4(_Gemma):
    model_type = "gemma4_text"
    names = _Gemma.names | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        **mlp_names("experts.*", "_exps"),
    }

    def fields(self) -> Fields:
        fields, settings = super().fields(), self.settings
        slides = settings.by_layer("attention.sliding_window_pattern")
        kv_head_counts = dict(zip(map(bool, slides), self.kv_head_counts, strict=True))
        first_full = slides.index(0) if 0 in slides else 0
        head_dim = settings.size("attention.key_length_swa")
        settings.refuse_unless_neutral(
            {"attention.value_length_swa": head_dim, "rope.dimension_count_swa": head_dim}
        )
        fields |= {
            "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
            "sliding_window": settings.size("attention.sliding_window"),
            "head_dim": head_dim,
            "global_head_dim": self.head_dim,
            "num_key_value_heads": kv_head_counts.get(True, self.kv_head_counts[0]),
            "num_global_key_value_heads": kv_head_counts.get(False),
            "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in self.tensors,
            "num_kv_shared_layers": settings.size("attention.shared_kv_layers", 0, minimum=0),
            "use_double_wide_mlp": len(set(settings.by_layer("feed_forward_length"))) > 1,
            "vocab_size_per_layer_input": fields["vocab_size"],
            "hidden_size_per_layer_input": settings.size(
                "embedding_length_per_layer_input", minimum=0
            ),
        }
        if "blk.0.ffn_gate_inp.weight" not in self.tensors:
            return fields
        experts = self.expert_fields()
        active_count = experts["num_experts_per_tok"]
        return fields | experts | {"enable_moe_block": True, "top_k_experts": active_count}

    def rope(self) -> Fields:
        divisors = self.take_numbers("rope_freqs.weight")
        turning = [divisor for divisor in divisors if divisor < _STILL]
        if divisors[: len(turning)] != [1] * len(turning):
            rule = "rope_freqs.weight may only keep the last of these dimensions still"
            raise self.settings.refusal("rope.dimension_count", rule)
        share = min(1, (len(turning) + 0.25) / len(divisors))
        return self.settings.rope() | {"rope_type": "proportional", "partial_rotary_factor": share}
