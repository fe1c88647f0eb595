"""Writes a checkpoint of random bfloat16 weights in the shape of a published model.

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

from ropeway.compute.program import Weight
from ropeway.models.config import Config
from ropeway.models.registry import record_program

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
SHAPES = {"llama-3b": LLAMA, "qwen3-0.6b": QWEN3, "qwen3.5-0.8b": QWEN3_5}


class WantedTensors:
    """Stands in for a checkpoint, to note the tensors that its family asks for."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.shapes: dict[str, tuple[int, ...]] = {}

    def __contains__(self, name: str) -> bool:
        return False

    def weight(self, name: str, *shape: int) -> Weight:
        self.shapes[name] = shape
        return Weight(name, shape, lambda: np.zeros(shape))


def random_tensor(generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 1:
        return np.ones(shape, ml_dtypes.bfloat16)
    return (0.02 * generator.standard_normal(shape, np.float32)).astype(ml_dtypes.bfloat16)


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
    generator = np.random.default_rng(0)
    wanted = WantedTensors(Config.read(options.folder / "config.json"))
    record_program(wanted)
    tensors = {name: random_tensor(generator, shape) for name, shape in wanted.shapes.items()}
    save_file(tensors, options.folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
