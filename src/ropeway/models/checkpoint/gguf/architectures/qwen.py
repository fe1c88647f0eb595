"""Qwen2, Qwen3 and Qwen3.5, dense and with experts."""

import re
from collections.abc import Mapping

import numpy as np

from ropeway.compute.cpu.blocks import with_inputs_reordered
from ropeway.compute.program import Weight
from ropeway.models.checkpoint.gguf.architectures.base import (
    Architecture,
    Fields,
    as_log_decay_rates,
    less_one,
    mlp_names,
)
from ropeway.models.checkpoint.gguf.container import Tensor
from ropeway.models.checkpoint.gguf.settings import Settings


class Qwen2(Architecture):
    model_type = "qwen2"


class Qwen3(Architecture):
    model_type = "qwen3"


class Qwen3Moe(Architecture):
    model_type = "qwen3_moe"

    def fields(self) -> Fields:
        return super().fields() | self.expert_fields() | {"norm_topk_prob": True}


class Qwen35(Architecture):
    model_type = "qwen3_5_text"
    names = Architecture.names | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **mlp_names("mlp.shared_expert", "_shexp"),
    }
    rotates_partly = True

    def __init__(self, settings: Settings, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(settings, tensors)
        self._guessing_layer_count = settings.size("nextn_predict_layers", 0, minimum=0)
        self.layer_count -= self._guessing_layer_count
        self._key_head_count = settings.size("ssm.group_count")
        self._value_head_count = settings.size("ssm.time_step_rank")
        self._value_dim = settings.size("ssm.inner_size") // self._value_head_count

    def fields(self) -> Fields:
        return super().fields() | {
            "full_attention_interval": self.settings.size("full_attention_interval", 4),
            "linear_conv_kernel_dim": self.settings.size("ssm.conv_kernel"),
            "linear_num_key_heads": self._key_head_count,
            "linear_num_value_heads": self._value_head_count,
            "linear_key_head_dim": self.settings.size("ssm.state_size"),
            "linear_value_head_dim": self._value_dim,
        }

    def restore(self, name: str, weight: Weight) -> Weight:
        _, is_linear, rest = name.partition(".linear_attn.")
        part = rest.removesuffix(".weight")
        if not is_linear:
            return less_one(weight) if name.endswith("norm.weight") else weight
        if part == "A_log":
            weight = as_log_decay_rates(weight)
        if part == "norm" or self._key_head_count == self._value_head_count:
            return weight
        has_one_for_each_head = part in ("A_log", "dt_bias", "in_proj_a", "in_proj_b")
        head_width = 1 if has_one_for_each_head else self._value_dim
        size = weight.shape[-1 if part == "out_proj" else 0]
        start = size - self._value_head_count * head_width  # after queries and keys
        if start < 0:  # The caller refuses its shape.
            return weight
        order = self._value_order(head_width)
        if part == "out_proj":
            return weight if start else with_inputs_reordered(weight, order)
        return weight.picked("grouped", [*range(start), *(start + row for row in order)])

    def untaken(self) -> list[str]:
        """The last layers guess later tokens, and the model is whole without them."""
        spare = range(self.layer_count, self.layer_count + self._guessing_layer_count)
        is_spare = re.compile("|".join(rf"blk\.{index}\..*" for index in spare)).fullmatch
        return [name for name in super().untaken() if not is_spare(name)]

    def _value_order(self, head_width: int) -> list[int]:
        """Where the file has each place of the value heads. It deals them out to the key heads in
        turn, where transformers gives each key head a run."""
        places = np.arange(self._value_head_count * head_width)
        order: list[int] = (
            places.reshape(-1, self._key_head_count, head_width).swapaxes(0, 1).ravel().tolist()
        )
        return order


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"

    def fields(self) -> Fields:
        shared_width = self.settings.size("expert_shared_feed_forward_length")
        fields = super().fields() | self.expert_fields()
        return fields | {"shared_expert_intermediate_size": shared_width}
