"""Writes a llama checkpoint of random bfloat16 weights in the shape of a 3B model (6 GB).

Speed does not depend on what the weights say, so this stands in for a large download.
"""

import argparse
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

TOKENIZER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
# Llama 3.2 3B's layers, with the tokenizer's smaller vocabulary.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "vocab_size": 49_152,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tensor_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def random_tensor(generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 1:
        return np.ones(shape, ml_dtypes.bfloat16)
    return (0.02 * generator.standard_normal(shape, np.float32)).astype(ml_dtypes.bfloat16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=CONFIG["num_hidden_layers"])
    options = parser.parse_args()
    config = CONFIG | {"num_hidden_layers": options.layers}
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in TOKENIZER_FILES:
        shutil.copyfile(hf_hub_download(TOKENIZER_MODEL, name), options.folder / name)
    (options.folder / "config.json").write_text(json.dumps(config, indent=2))
    generator = np.random.default_rng(0)
    shapes = tensor_shapes(config)
    tensors = {name: random_tensor(generator, shape) for name, shape in shapes.items()}
    save_file(tensors, options.folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
