"""A small random checkpoint for each GGUF architecture, within what llama.cpp can run."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.support.random_families import edit_json, save_random_model

TEXT = (
    "I'M sure they'll say:\n\n1. CamelCase/HTTPServer's\n   2400  + 56789 =/\r\n\t7 naïve किताब 雨"
    " and then the rope went over the hill, where it's still running."
)
_VOCAB_SIZE = 400
_SENTENCEPIECE_MODEL = Path(__file__).parents[2] / "data/gguf/tokenizer.model"


class Case(NamedTuple):
    family: str
    """Its case in `random_families`."""
    pre: str
    """The pre-tokenizer of its published files."""
    changes: dict
    published: dict | None = None
    """Fields of published configs that transformers no longer saves."""
    flags: tuple = ()
    quant: str = "Q4_K_M"


# K-quants need rows of 256.
_SHARED = {
    "vocab_size": _VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "attention_bias": False,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [3, 3, 2]},
}
_EVERY_OTHER = {"full_attention_interval": 2}
_QWEN3_5_MOE = _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 64}
_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + i / 20 for i in range(24)],
    "long_factor": [1 + i / 2 for i in range(24)],
}
_MINISTRAL3 = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1, "beta_fast": 4.0}
_GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "num_hidden_layers": 4}
_GEMMA4["layer_types"] = ["sliding_attention", "full_attention"] * 2
_GEMMA4_EXPERTS = (
    _GEMMA4
    | _EXPERTS
    | {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "top_k_experts": 3,
    }
)
_GRANITE_EXPERTS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 3,
    "intermediate_size": 32,
    "shared_intermediate_size": 64,
}
_MAMBA = {"layer_types": ["mamba", "attention"]}
_NO_MAMBA = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
_GRANITE = {
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "shared_intermediate_size": 256,
    "num_experts_per_tok": 0,
}

CASES = {
    "llama": Case("llama", "sentencepiece", {}),
    "gpt2": Case("gpt2", "gpt-2", {"n_ctx": 1024}),
    "qwen2": Case("qwen2", "qwen2", {"use_sliding_window": False, "rope_parameters": _YARN}),
    "qwen3": Case("qwen3", "qwen2", {"attention_bias": False, "head_dim": 32}),
    "qwen3moe": Case("qwen3_moe", "qwen2", _EXPERTS | {"mlp_only_layers": []}),
    "qwen35": Case("qwen3_5_text", "qwen35", _QWEN3_5, _EVERY_OTHER),
    "qwen35moe": Case("qwen3_5_moe_text", "qwen35", _QWEN3_5_MOE, _EVERY_OTHER),
    "qwen35moe-fused": Case(
        "qwen3_5_moe_text", "qwen35", _QWEN3_5_MOE, _EVERY_OTHER, ("--fuse-gate-up-exps",)
    ),
    "mistral": Case("mistral-no-window", "pixtral", {}),
    "mistral3": Case(
        "ministral3",
        "tekken",
        {
            "max_position_embeddings": 4 * 64,
            "rope_parameters": _YARN | _MINISTRAL3 | {"original_max_position_embeddings": 64},
        },
    ),
    "phi3": Case(
        "phi3",
        "sentencepiece",
        {
            "sliding_window": None,  # llama.cpp ignores it.
            "original_max_position_embeddings": 64,
            "partial_rotary_factor": 0.75,
            "rope_parameters": _LONG_ROPE,
        },
        {"rope_scaling": _LONG_ROPE},
    ),
    "smollm3": Case(
        "smollm3",
        "smaug-bpe",
        {"num_hidden_layers": 4, "mlp_bias": False, "use_sliding_window": False},
    ),
    "gemma3": Case(
        "gemma3_text",
        "sentencepiece",
        {
            "vocab_size": 300,
            "num_hidden_layers": 6,
            "query_pre_attn_scalar": 64,
            "sliding_window_pattern": 6,
        },
    ),
    "lfm2": Case("lfm2", "lfm2", {"conv_bias": False, "block_multiple_of": 256}),
    "lfm2moe": Case(
        "lfm2_moe",
        "lfm2",
        _EXPERTS | {"layer_types": ["conv", "full_attention"], "routed_scaling_factor": 1.0},
    ),
    "gemma4": Case(
        "gemma4_text",
        "gemma4",
        _GEMMA4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": _VOCAB_SIZE},
        {"global_head_dim": 64},
    ),
    "gemma4-experts": Case(
        "gemma4_text",
        "gemma4",
        _GEMMA4_EXPERTS,
        {"global_head_dim": 64, "num_global_key_value_heads": 1},
    ),
    "gpt-oss": Case(
        "gpt_oss",
        "gpt-4o",
        {
            "num_local_experts": 4,
            "intermediate_size": 32,
            "swiglu_limit": 7.0,
            # llama.cpp rounds the ends of YaRN's ramp, and the model does not. Here both are slow.
            "max_position_embeddings": 1 << 22,
            "rope_parameters": _YARN
            | {"truncate": False, "original_max_position_embeddings": 1 << 20},
        },
        quant="MXFP4_MOE",
    ),
    "granitehybrid": Case("granitemoehybrid", "dbrx", _GRANITE | _MAMBA, _MAMBA),
    "granitehybrid-experts": Case(
        "granitemoehybrid", "dbrx", _GRANITE | _MAMBA | _GRANITE_EXPERTS, _MAMBA
    ),
    "granite": Case(
        "granitemoehybrid",
        "dbrx",
        _GRANITE | _NO_MAMBA,
        _NO_MAMBA,
    ),
    "granitemoe": Case(
        "granitemoehybrid", "refact", _GRANITE | _NO_MAMBA | _GRANITE_EXPERTS, _NO_MAMBA
    ),
}


def save_original(name, folder):
    family, pre, changes, published, *_ = CASES[name]
    if not (folder / "config.json").exists():
        save_random_model(family, folder, **json.loads(json.dumps(_SHARED | changes)))
        if pre == "gemma4":
            _scale_queries(folder / "model.safetensors")
    edit_json(folder / "config.json", **published or {})
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if pre == "sentencepiece":
        shutil.copy(_SENTENCEPIECE_MODEL, folder)
        if name == "phi3":  # llama.cpp looks for this token.
            (folder / "added_tokens.json").write_text('{"<|endoftext|>": 300}')
        (folder / "tokenizer.json").unlink(missing_ok=True)
        edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    else:
        _trained_tokenizer(is_byte_level=pre != "gemma4").save(str(folder / "tokenizer.json"))
    return folder


def _scale_queries(path):
    """Gemma 4 leaves the scale of scores to its gains. Gains of 1 would magnify every rounding."""
    tensors = {
        name: values / len(values) ** 0.5 if ".q_norm." in name else values
        for name, values in load_file(path).items()
    }
    save_file(tensors, path, {"format": "pt"})


def _trained_tokenizer(is_byte_level):
    """Its merges cross the ends of words, so that a wrong split shows."""
    tokenizer, special_tokens = Tokenizer(models.BPE()), ["<s>", "</s>"]
    if is_byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.normalizer, alphabet = normalizers.Replace(" ", "▁"), []
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        special_tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    size = _VOCAB_SIZE - 4 * is_byte_level  # transformers adds some tokens for some families.
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special_tokens,
        initial_alphabet=alphabet,
        max_token_length=3,
        show_progress=False,
    )
    pairs = [TEXT[i : i + 2] for i in range(len(TEXT))]
    tokenizer.train_from_iterator(
        pairs if is_byte_level else TEXT.replace("雨", "").split("\n"), trainer
    )
    saved = json.loads(tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"unused{i}": i for i in range(len(vocabulary), size)}
    saved["added_tokens"] = saved["added_tokens"][:2]
    saved["model"]["byte_fallback"] = not is_byte_level
    return Tokenizer.from_str(json.dumps(saved))
