"""What most architectures share: Llama's settings, and its names for tensors."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ropeway.compute import elementary
from ropeway.compute.program import Weight
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.gguf.container import Tensor
from ropeway.models.checkpoint.gguf.settings import Settings
from ropeway.models.checkpoint.gguf.weights import as_weight

Fields = dict[str, Any]

_NAME = re.compile(r"(?:(?:model\.layers|h)\.(\d+)\.)?(.+?)(\.weight|\.bias)?")
_EXPERT = re.compile(r"(?<=experts\.)\d+")
_FUSED_HALVES = {"ffn_gate_exps": 0, "ffn_up_exps": 1}


def mlp_names(module: str, ending: str = "") -> dict[str, str]:
    return {f"{module}.{part}_proj": f"ffn_{part}{ending}" for part in ("gate", "up", "down")}


_LLAMA_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    **mlp_names("mlp"),
    **mlp_names("mlp.experts.*", "_exps"),
}


class Architecture:
    """Presents a file's tensors and settings as the checkpoint that it was converted from."""

    model_type: ClassVar[str]
    names = _LLAMA_NAMES
    """A module's or a parameter's name in transformers, less its layer's, and in the file."""
    interleaves_rotations: ClassVar[bool] = False
    """Whether the converter puts side by side the rows that rotate together."""
    rotates_partly: ClassVar[bool] = False

    def __init__(self, settings: Settings, tensors: Mapping[str, Tensor]) -> None:
        self.settings = settings
        self.tensors = tensors
        self._taken: set[str] = set()
        self.layer_count = settings.size("block_count")
        if self.layer_count > len(tensors):
            raise settings.refusal("block_count", f"the file has only {len(tensors)} tensors")
        self.width = settings.size("embedding_length")
        self.head_count = max(1, *settings.by_layer("attention.head_count"))
        self.head_dim = settings.size("attention.key_length", self.width // self.head_count)
        self.kv_head_counts = settings.by_layer("attention.head_count_kv", self.head_count)
        """0 for a layer that does not attend."""

    def fields(self) -> Fields:
        """What config.json would have said."""
        settings, head_dim = self.settings, self.head_dim
        settings.refuse_unless_neutral({"attention.causal": True})
        for name in ("attention.value_length", "rope.dimension_count")[: 2 - self.rotates_partly]:
            if settings.size(name, head_dim) != head_dim or head_dim % 2:
                raise settings.refusal(name, f"must be even, and equal a head's {head_dim}")
        fields = {
            "model_type": self.model_type,
            "vocab_size": self.stored("token_embd.weight").shape[0],
            "hidden_size": self.width,
            "num_hidden_layers": self.layer_count,
            "num_attention_heads": self.head_count,
            "num_key_value_heads": max(self.kv_head_counts) or self.head_count,
            "head_dim": head_dim,
            "max_position_embeddings": settings.size("context_length"),
            "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self.rope(),
            "attention_bias": any(name.endswith(".attn_q.bias") for name in self.tensors),
            "mlp_bias": "blk.0.ffn_up.bias" in self.tensors,
            "tie_word_embeddings": "output.weight" not in self.tensors,
        }
        if "feed_forward_length" in settings:  # A model that has only experts may lack it.
            fields["intermediate_size"] = settings.by_layer("feed_forward_length")[0]
        if self.rotates_partly:  # The quarter keeps a family's product from rounding down.
            rotated_dim = settings.size("rope.dimension_count", head_dim)
            fields["partial_rotary_factor"] = min(1, (rotated_dim + 0.25) / head_dim)
        return fields

    def expert_fields(self) -> Fields:
        return {
            "num_experts": self.settings.size("expert_count"),
            "num_experts_per_tok": self.settings.size("expert_used_count"),
            "moe_intermediate_size": self.settings.size("expert_feed_forward_length"),
        }

    def rope(self) -> Fields:
        """Llama 3's scaling comes as a divisor for each frequency, which LongRoPE can express."""
        rope = self.settings.rope()
        if "rope_freqs.weight" in self.tensors:
            short = long = self.take_numbers("rope_freqs.weight")
        elif "rope_factors_long.weight" in self.tensors:
            short, long = (self.take_numbers(f"rope_factors_{x}.weight") for x in ("short", "long"))
        else:
            return rope
        if rope["rope_type"] != "default":
            rule = "a file with a divisor for each frequency can have no other scaling"
            raise self.settings.refusal("rope.scaling.type", rule)
        divisors = {"short_factor": short, "long_factor": long, "attention_factor": 1}
        return rope | divisors | {"rope_type": "longrope"}

    def restore(self, name: str, weight: Weight) -> Weight:
        """The weight that transformers knows as `name`, from what the converter made of it."""
        is_rotated = ".q_proj." in name or ".k_proj." in name
        if not (self.interleaves_rotations and is_rotated) or weight.shape[0] % self.head_dim:
            return weight
        pairs = np.arange(weight.shape[0]).reshape(-1, self.head_dim // 2, 2)
        return weight.picked("halves", pairs.swapaxes(1, 2).ravel().tolist())

    def has(self, name: str) -> bool:
        stored_name = self._locate(name)[0]
        return bool(stored_name) and stored_name in self.tensors

    def take(self, name: str) -> Tensor:
        """The tensor that transformers knows as `name`. An expert's is part of a stack."""
        stored_name, expert, half = self._locate(name)
        if not stored_name or stored_name not in self.tensors:
            raise ModelLoadError(f"{self.settings.path} lacks the tensor that stands for {name}.")
        self._taken.add(stored_name)
        tensor = self.tensors[stored_name]
        if expert is not None:
            tensor = tensor.part(expert, self.settings.size("expert_count"))
        return tensor if half is None else tensor.part(half, 2)

    def take_numbers(self, stored_name: str) -> list[float]:
        self._taken.add(stored_name)
        numbers: list[float] = as_weight(self.stored(stored_name)).read().ravel().tolist()
        return numbers

    def untaken(self) -> list[str]:
        return [name for name in self.tensors if name not in self._taken]

    def stored(self, stored_name: str) -> Tensor:
        if stored_name not in self.tensors:
            raise ModelLoadError(f"{self.settings.path} lacks the tensor {stored_name}.")
        return self.tensors[stored_name]

    def _locate(self, name: str) -> tuple[str, int | None, int | None]:
        """Its name in the file, its expert, and its half of a tensor that fuses gate and up."""
        match = _NAME.fullmatch(name)
        assert match
        layer, module, ending = match.groups("")
        found = _EXPERT.search(module)
        module, expert = _EXPERT.sub("*", module), int(found[0]) if found else None
        if module not in self.names:
            return "", None, None
        prefix, stored = f"blk.{layer}." if layer else "", self.names[module]
        fused = f"{prefix}ffn_gate_up_exps{ending}"
        if stored in _FUSED_HALVES and fused in self.tensors:
            return fused, expert, _FUSED_HALVES[stored]
        return f"{prefix}{stored}{ending}", expert, None


def less_one(weight: Weight) -> Weight:
    """A gain that transformers holds less one. Adding one again gives the file's own value."""
    return weight.derived("-1", weight.shape, lambda gains: gains.astype(np.float32) - 1)


def as_log_decay_rates(weight: Weight) -> Weight:
    """`A_log`, which the converter stores as `-exp(A_log)`."""
    return weight.derived("log", weight.shape, lambda a: elementary.log(-a).astype(np.float32))
