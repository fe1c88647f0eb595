"""Refuses the parts of a checkpoint that would change its answers, and that nothing applies."""

import re
from collections.abc import Iterable
from pathlib import Path

from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.config import Config

ADAPTER_FILE = "adapter_config.json"

# Other architectures' fields, which converted models bring along. These values do nothing.
_NEUTRAL_FIELDS = {
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping", "clip_qkv")),
    **dict.fromkeys(("attention_multiplier", "scale_depth", "attention_chunk_size")),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "scale_emb"), 1),
    **dict.fromkeys(("logits_scaling", "logit_scale"), 1),
    **dict.fromkeys(("rope_interleaved", "rope_traditional", "alibi"), False),
}
# The families that do apply some of them, by how their `model_type` starts.
_APPLIED_FIELDS = {
    "gemma4": {"final_logit_softcapping"},
    "granitemoehybrid": {
        *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    },
}
VISION_TENSOR = re.compile(
    r"(model\.)?(vision_tower|multi_modal_projector|visual|vision_model|connector)\..*"
)
_NOT_FOR_TEXT = re.compile(
    VISION_TENSOR.pattern + r"|(model\.)?mtp\..*"  # It guesses later tokens.
    r"|(model\.)?(audio_tower|embed_audio|embed_vision|vision_embedder)\..*"
    r"|(v_head|value_head|multiple_choice_head)\..*"  # Left from training, beside the head.
    r"|.*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias|_extra_state)"  # Not learned.
)
_NOT_FOR_EMBEDDING = re.compile(
    r"(\w+\.)?(pooler\..*|embeddings\.(position|token_type)_ids)"
    r"|(cls|lm_head|language_model\.lm_head)\..*"  # The heads that it was pretrained with.
)


def refuse_quantized(config: Config) -> None:
    for fields in (config, config.text_half()):
        if "quantization_config" in fields:
            method = fields.section("quantization_config").fields.get("quant_method")
            if (fields.fields.get("model_type"), method) == ("gpt_oss", "mxfp4"):
                continue
            raise ModelLoadError(
                f"{config.path.parent} is already quantized ({method or 'no method named'}), "
                "which is not supported. Use the original checkpoint with --quantize int8 or "
                "int4, or a GGUF file."
            )


def refuse_quantizing_again(path: Path, block_types: Iterable[str], quantize: str | None) -> None:
    if quantize and (names := ", ".join(block_types)):
        raise ModelLoadError(
            f"{path} is already quantized ({names}), and runs on integers as it is. Leave out "
            "--quantize."
        )


def refuse_adapter(folder: Path) -> None:
    if (folder / ADAPTER_FILE).exists():
        raise ModelLoadError(
            f"{folder} has an adapter ({ADAPTER_FILE}), which is not a model. Name its base as the "
            "model and add --lora NAME=PATH, or move that file away to serve the weights as they "
            "are."
        )


def refuse_unsupported_fields(config: Config) -> None:
    family = str(config.fields.get("model_type")).partition("_")[0]
    config, applied = config.text_half(), _APPLIED_FIELDS.get(family, ())
    for name, causal in {"use_bidirectional_attention": False, "is_causal": True}.items():
        if config.fields.get(name) not in (None, causal, "vision"):  # The last leaves text causal.
            raise config.refusal(name, "only causal models of this family are supported")
    config.refuse_unless_neutral(
        {name: value for name, value in _NEUTRAL_FIELDS.items() if name not in applied}
    )


def refuse_unused_tensors(path: Path, names: Iterable[str], *, pools: bool) -> None:
    names = (name for name in names if not (pools and _NOT_FOR_EMBEDDING.fullmatch(name)))
    if unused := sorted(name for name in names if not _NOT_FOR_TEXT.fullmatch(name)):
        others = f" and {len(unused) - 1} more" if unused[1:] else ""
        raise ModelLoadError(
            f"{path} has the tensor {unused[0]}{others}, which the model that it describes does "
            "not use. Its answers could be wrong without them."
        )
