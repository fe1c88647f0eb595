"""A small random checkpoint of each family, built and saved by transformers.

Sizes fill no vector, tile or page, and every weight is large enough that a wrong detail shows.
"""

import copy
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 301
MAX_POSITIONS = 640

_SHARED = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_POSITIONS,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 160}
_PHI3 = {
    "hidden_size": 96,
    "original_max_position_embeddings": 100,
    "rope_parameters": {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
        "long_factor": [1.2, 2.0, 3.0, 5.0, 8.0, 13.0],
    },
}
_GEMMA3 = {
    "num_hidden_layers": 7,
    "head_dim": 22,
    "query_pre_attn_scalar": 17,
    "sliding_window": 37,
    "sliding_window_pattern": 3,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_QWEN3_MOE = {
    "head_dim": 22,
    "num_experts": 11,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 41,
}
_QWEN3_5 = {
    "num_hidden_layers": 5,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 21,
    "linear_value_head_dim": 83,
}
_QWEN3_5_MOE = _QWEN3_5 | _QWEN3_MOE | {"head_dim": 24, "shared_expert_intermediate_size": 29}
_MINISTRAL3 = {
    "head_dim": 22,
    "max_position_embeddings": 4 * 150,
    "rope_parameters": _YARN
    | {
        "original_max_position_embeddings": 150,
        "rope_theta": 1e6,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
_GEMMA4 = {
    "num_hidden_layers": 5,
    "head_dim": 22,
    "global_head_dim": 44,
    "sliding_window": 37,
    "layer_types": [
        f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")
    ],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 13,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "final_logit_softcapping": 5.0,
}
_GEMMA4_MOE = {
    "pad_token_id": 0,
    "head_dim": 22,
    "global_head_dim": 290,
    "sliding_window": 37,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 11,
    "top_k_experts": 3,
    "moe_intermediate_size": 41,
}
_GRANITE = {
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 6,
    "mamba_d_state": 21,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 45,
    "num_local_experts": 0,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.7,
    "rms_norm_eps": 0.01,
}
_SIGLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
    "patch_size": 16,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 72,
}

# Case: (model_type, config fields).
CASES = {
    "llama": ("llama", {}),
    "gpt2": ("gpt2", {}),
    "qwen2": (
        "qwen2",
        {
            "use_sliding_window": True,
            "sliding_window": 40,
            "max_window_layers": 1,
            "rope_parameters": _YARN,
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 22, "attention_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"head_dim": 18, "sliding_window": 270}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "ministral-mixed": (
        "ministral",
        {
            "head_dim": 18,
            "sliding_window": 37,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
    ),
    "ministral3": ("ministral3", _MINISTRAL3),
    "mistral3-vision": (
        "mistral3",
        {"text_config": _MINISTRAL3 | {"model_type": "ministral3"}, "vision_config": _SIGLIP},
    ),
    "phi3": ("phi3", _PHI3 | {"sliding_window": 5}),
    "smollm3": (
        "smollm3",
        {
            "num_hidden_layers": 4,
            "mlp_bias": True,
            "use_sliding_window": True,
            "sliding_window": 32,
        },
    ),
    "gemma3_text": ("gemma3_text", _GEMMA3),
    "gemma3": (
        "gemma3",
        {"text_config": _GEMMA3, "vision_config": _SIGLIP, "mm_tokens_per_image": 4},
    ),
    "idefics3": ("idefics3", {"text_config": {"model_type": "llama"}, "vision_config": _SIGLIP}),
    "qwen3_moe": ("qwen3_moe", _QWEN3_MOE | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3_moe-stacked": ("qwen3_moe", _QWEN3_MOE | {"decoder_sparse_step": 2}),
    "qwen3_5_text": ("qwen3_5_text", _QWEN3_5 | {"attention_bias": True}),
    "qwen3_5": (
        "qwen3_5",
        {
            "text_config": _QWEN3_5 | {"num_hidden_layers": 4},
            "vision_config": _QWEN_VISION,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _QWEN3_5_MOE | {"num_hidden_layers": 4}),
    "qwen3_5_moe-stacked": (
        "qwen3_5_moe",
        {"text_config": _QWEN3_5_MOE | {"num_hidden_layers": 4}, "vision_config": _QWEN_VISION},
    ),
    "lfm2": (
        "lfm2",
        {
            "full_attn_idxs": [1],
            "conv_bias": True,
            "block_multiple_of": 7,
            "block_ffn_dim_multiplier": 1.3,
        },
    ),
    "lfm2_moe": (
        "lfm2_moe",
        {
            "layer_types": ["conv", "full_attention", "conv"],
            "num_dense_layers": 1,
            "num_experts": 11,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 41,
            "routed_scaling_factor": 1.3,
        },
    ),
    "gemma4_text": ("gemma4_text", _GEMMA4),
    "gemma4-experts": (
        "gemma4",
        {"text_config": _GEMMA4_MOE, "vision_config": _SIGLIP | {"num_key_value_heads": 1}},
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "head_dim": 22,
            "sliding_window": 37,
            "intermediate_size": 41,
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "swiglu_limit": 1.5,
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
    "granitemoehybrid": ("granitemoehybrid", _GRANITE),
    "granitemoehybrid-experts": (
        "granitemoehybrid",
        _GRANITE
        | {
            "num_local_experts": 7,
            "intermediate_size": 41,
            "position_embedding_type": "rope",
            "mamba_n_heads": 2,
            "mamba_proj_bias": True,
            "mamba_conv_bias": False,
        },
    ),
    "lfm2-no-attention": (
        "lfm2",
        {"full_attn_idxs": [], "conv_L_cache": 5, "block_auto_adjust_ff_dim": False},
    ),
}


def save_random_model(case, folder, *, dtype="float32", shard_size="1GB", seed=0, **changes):
    """Returns transformers' model, in float32, with the values that were saved as `dtype`."""
    import torch
    import transformers

    model_type, fields = json.loads(json.dumps(CASES[case]))  # transformers changes what it gets.
    fields |= changes
    model_type = fields.pop("model_type", model_type)
    if "text_config" in fields:
        fields["text_config"] = _SHARED | fields["text_config"]
        auto_class = transformers.AutoModelForImageTextToText
    else:
        fields, auto_class = _SHARED | fields, transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = auto_class.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-5, 1)  # Some heads forget at once, and some hardly at all.
            elif parameter.dim() == 1:
                parameter += 0.3 * torch.randn_like(parameter)
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
            parameter.copy_(parameter.to(getattr(torch, dtype)))
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "expert_bias")):
                buffer.copy_(buffer.uniform_(0.5, 1).to(getattr(torch, dtype)))
    copy.deepcopy(model).to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=not case.endswith("stacked")
    )
    _save_byte_tokenizer(folder)
    return model


def edit_json(path, remove=(), **fields):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(kept | fields, indent=2))


def reference_logprobs(model, token_ids):
    """[position, token id]"""
    import torch

    torch.set_num_threads(1)  # On tiny models its threads spend far longer spinning than working.
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([token_ids]), use_cache=False).logits
    return logits[0].log_softmax(-1).numpy()


def with_noisy_matrices(model, relative_noise):
    """A copy that shows how much this model magnifies the rounding of its products."""
    import torch

    noisy, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for matrix in (parameter for parameter in noisy.parameters() if parameter.dim() > 1):
            matrix += relative_noise * matrix.std() * torch.randn(matrix.shape, generator=generator)
    return noisy


def _save_byte_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
