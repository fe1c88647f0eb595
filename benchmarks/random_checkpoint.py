"""Writes a checkpoint of random bfloat16 weights in the shape of a published model.

Speed does not depend on what the weights say, so this stands in for a large download.
"""

import argparse
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from ropeway.compute.program import Weight
from ropeway.models.checkpoint.config import Config
from ropeway.models.families.registry import record_program
from ropeway.text.tokenizer import Tokenizer

TOKENIZER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
# Llama 3.2 3B's layers, with the tokenizer's smaller vocabulary.
LLAMA = {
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
QWEN3 = LLAMA | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "head_dim": 128,
    "vocab_size": 151_936,
}
QWEN3_5 = QWEN3 | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "vocab_size": 248_320,
}
LLAMA_8B = LLAMA | {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
    "vocab_size": 128_256,
}
# OLMoE-1B-7B's experts in Qwen3's layers: 1.1 billion active weights, of 6.7.
MIXTURE = QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_key_value_heads": 4,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1024,
    "norm_topk_prob": True,
    "vocab_size": 49_152,
}
SHAPES = {
    "llama-3b": LLAMA,
    "llama-8b": LLAMA_8B,
    "qwen3-0.6b": QWEN3,
    "qwen3.5-0.8b": QWEN3_5,
    "mixture-1b": MIXTURE,
}


_DEVIATION = 0.02
_POOL_VALUES = 10_000_019  # A prime, so that no two rows of a matrix are alike.


class RandomCheckpoint:
    """Stands in for a checkpoint, with whatever tensors its family asks for, and no files."""

    path = Path("random")
    block_types = paths = stamps = ()
    has_modules = False

    def __init__(self, fields: dict[str, object]) -> None:
        self.config = Config(Path("config.json"), fields)
        self.weights: dict[str, Weight] = {}
        self._generator = np.random.default_rng(0)
        self._pool = _DEVIATION * self._generator.standard_normal(_POOL_VALUES, np.float32)
        self._pool = self._pool.astype(ml_dtypes.bfloat16)

    def __contains__(self, name: str) -> bool:
        return False

    def weight(self, name: str, *shape: int) -> Weight:
        shift = self._generator.integers(_POOL_VALUES)

        def read() -> np.ndarray:
            if len(shape) == 1:
                return np.ones(shape, ml_dtypes.bfloat16)
            return np.resize(np.roll(self._pool, shift), shape)

        return self.weights.setdefault(name, Weight(name, shape, read))

    def unused_tensors(self) -> list[str]:
        return []

    def read_tokenizer(self) -> Tokenizer:
        return Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE()))

    def read_generation_config(self) -> Config:
        return self.config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3b")
    options = parser.parse_args()
    config = SHAPES[options.shape]
    config |= {"num_hidden_layers": options.layers or config["num_hidden_layers"]}
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in TOKENIZER_FILES:
        shutil.copyfile(hf_hub_download(TOKENIZER_MODEL, name), options.folder / name)
    (options.folder / "config.json").write_text(json.dumps(config, indent=2))
    checkpoint = RandomCheckpoint(config)
    record_program(checkpoint)
    tensors = {name: weight.read() for name, weight in checkpoint.weights.items()}
    save_file(tensors, options.folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
