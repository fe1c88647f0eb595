"""A folder that holds a LoRA adapter, as PEFT saves it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.adapter import LowRank
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import DTYPES, StoredTensor, list_tensors
from ropeway.models.checkpoint.refusals import ADAPTER_FILE

_WEIGHTS_FILE = "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight")
# What a module's name starts with depends on the class that was tuned.
_PREFIX = re.compile(r"^((model|language_model|text_model|transformer)\.)*")
_NOT_FOR_TEXT = (
    "vision_tower.",
    "multi_modal_projector.",
    "visual.",
    "vision_model.",
    "connector.",
)

# Any other field that is set asks for a kind of adapter that is not applied, or is yet unknown.
_APPLIED_FIELDS = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"}
_CHECKED_FIELDS = {"peft_type", "bias", "init_lora_weights"}
_HARMLESS_FIELDS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config", "ensure_weight_tying"),
    *("megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "loftq_config", "lora_ga_config", "astra_config"),
}
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def read_adapter(folder: Path, shapes: Mapping[str, tuple[int, int]]) -> dict[str, LowRank]:
    """Its terms by module. `shapes` has the outputs and inputs of each that may have one."""
    config = Config.read(folder / ADAPTER_FILE)
    _refuse_other_kinds(config)
    path = folder / _WEIGHTS_FILE
    if not path.exists() and (pickle := path.with_suffix(".bin")).exists():
        raise ModelLoadError(f"{pickle} is a pickle, which Ropeway never loads.")
    terms: dict[str, LowRank] = {}
    for module, tensors in _factors_by_module(path).items():
        name = _PREFIX.sub("", module)
        if name.startswith(_NOT_FOR_TEXT):
            continue
        if name not in shapes or name in terms:
            raise ModelLoadError(
                f"{path} adapts {module}. This model has no such module, or it is one that takes "
                "no adapter, such as an expert."
            )
        rank = _for_module(config, "r", "rank_pattern", module).size("r", 8)
        alpha = _for_module(config, "lora_alpha", "alpha_pattern", module).number("lora_alpha", 8)
        scale = alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)
        output_width, input_width = shapes[name]
        down = _read(tensors.get("A"), path, f"{module}.lora_A", (rank, input_width))
        up = _read(tensors.get("B"), path, f"{module}.lora_B", (output_width, rank))
        terms[name] = LowRank(down, up * np.float32(scale))
    if not terms:
        raise ModelLoadError(f"{path} adapts no module of the language model.")
    return terms


def adapts_tower(folder: Path) -> bool:
    modules = _factors_by_module(folder / _WEIGHTS_FILE)
    return any(_PREFIX.sub("", module).startswith(_NOT_FOR_TEXT) for module in modules)


def _refuse_other_kinds(config: Config) -> None:
    config.choice("peft_type", {"LORA": None})
    config.refuse_unless_neutral({"bias": "none"})
    if config.fields.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        raise config.refusal(
            "init_lora_weights", "that changes the base's weights. Save it as a plain LoRA"
        )
    for name, value in config.fields.items():
        if value and name not in _APPLIED_FIELDS | _CHECKED_FIELDS | _HARMLESS_FIELDS:
            raise config.refusal(
                name, "Ropeway applies only plain LoRA and rsLoRA. Merge it into the weights"
            )


def _factors_by_module(path: Path) -> dict[str, dict[str, StoredTensor]]:
    factors: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in list_tensors(path).items():
        if not (match := _FACTOR.fullmatch(name)):
            raise ModelLoadError(
                f"{path} has the tensor {name}, but Ropeway applies only the lora_A and lora_B "
                "weights of linear modules. Merge it into the weights."
            )
        factors.setdefault(match[1], {})[name.removesuffix(".weight")[-1]] = tensor
    return factors


def _for_module(config: Config, field: str, patterns: str, module: str) -> Config:
    """With `field` as the first pattern that matches the end of the module's name sets it."""
    for pattern, value in config.section(patterns).fields.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return Config(config.path, {field: value})
        except re.error as error:
            raise config.refusal(patterns, f"{pattern} is no regular expression: {error}") from None
    return config


def _read(
    tensor: StoredTensor | None, path: Path, name: str, shape: tuple[int, int]
) -> NDArray[np.float32]:
    if tensor is None:
        raise ModelLoadError(f"{path}: {name} is missing.")
    reason = f"the model and {ADAPTER_FILE} imply {{}}. Was it trained on another model?"
    tensor.require(name, shape, DTYPES, reason)
    values = tensor.read().astype(np.float32)
    if not np.isfinite(values).all():
        raise ModelLoadError(f"{path}: {name} has values that are infinite or NaN.")
    return values
