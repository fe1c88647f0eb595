"""Granite. Files with no Mamba layers name other architectures, which differ in nothing else."""

import math
from collections.abc import Mapping

from ropeway.compute.program import Weight
from ropeway.models.checkpoint.gguf.architectures.base import (
    Architecture,
    Fields,
    as_log_decay_rates,
    mlp_names,
)
from ropeway.models.checkpoint.gguf.container import Tensor
from ropeway.models.checkpoint.gguf.settings import Settings


class Granite(Architecture):
    model_type = "granitemoehybrid"
    interleaves_rotations = True

    def __init__(self, settings: Settings, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(settings, tensors)
        self._expert_count = settings.size("expert_count", 0, minimum=0)
        self._shared = shared = "_shexp" if self._expert_count else ""
        self.names = Architecture.names | {
            "mamba.in_proj": "ssm_in",
            "mamba.conv1d": "ssm_conv1d",
            "mamba.dt_bias": "ssm_dt.bias",
            "mamba.A_log": "ssm_a",
            "mamba.D": "ssm_d",
            "mamba.norm": "ssm_norm",
            "mamba.out_proj": "ssm_out",
            "block_sparse_moe.router.layer": "ffn_gate_inp",
            **mlp_names("block_sparse_moe.experts.*", "_exps"),
            **mlp_names("shared_mlp", shared),
            "shared_mlp.output_linear": f"ffn_down{shared}",
        }

    def fields(self) -> Fields:
        settings = self.settings
        shared = self.tensors.get(f"blk.0.ffn_up{self._shared}.weight")
        rotates = settings.flag("rope.scaling.finetuned", True)  # So llama.cpp uses this key.
        # A multiplier of 0 stands for none.
        fields = super().fields() | {
            "layer_types": ["attention" if each else "mamba" for each in self.kv_head_counts],
            "position_embedding_type": "rope" if rotates else "nope",
            "num_local_experts": self._expert_count,
            "num_experts_per_tok": settings.size("expert_used_count", 0, minimum=0),
            "shared_intermediate_size": shared.shape[0] if shared else 0,
            "embedding_multiplier": settings.number("embedding_scale", 0) or 1,
            "residual_multiplier": settings.number("residual_scale", 0) or 1,
            "logits_scaling": settings.number("logit_scale", 0) or 1,
            "attention_multiplier": settings.number("attention.scale", 0)
            or 1 / math.sqrt(self.head_dim),
        }
        return fields if all(self.kv_head_counts) else fields | self._mamba_fields()

    def restore(self, name: str, weight: Weight) -> Weight:
        if name.endswith(".A_log"):
            return as_log_decay_rates(weight)
        if name.endswith(".mamba.norm.weight"):  # It has a row for each group.
            return weight.derived("flat", (math.prod(weight.shape),), lambda gains: gains)
        return super().restore(name, weight)

    def _mamba_fields(self) -> Fields:
        settings = self.settings
        inner_width, head_count = (
            settings.size("ssm.inner_size"),
            settings.size("ssm.time_step_rank"),
        )
        return {
            "mamba_expand": inner_width // self.width,
            "mamba_n_heads": head_count,
            "mamba_d_head": inner_width // head_count,
            "mamba_n_groups": settings.size("ssm.group_count"),
            "mamba_d_state": settings.size("ssm.state_size"),
            "mamba_d_conv": settings.size("ssm.conv_kernel"),
            "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in self.tensors),
        }
