"""Writes a GGUF file of random blocks in one of random_checkpoint.py's shapes, typed as Q4_K_M is.

It takes seconds, where converting and quantizing a checkpoint would take many minutes.
"""

import argparse
import json
import re
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from random_checkpoint import SHAPES, TOKENIZER_MODEL, RandomCheckpoint

from ropeway.models.families.registry import record_program

Type = gguf.GGMLQuantizationType

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
# Where a block has its factors, and those that give a mean of 0 and a deviation of about 0.02.
FACTORS = {Type.Q4_K: (0, [8e-5, 6e-4]), Type.Q6_K: (208, [1.5e-5])}


def type_of(name: str, shape: tuple[int, ...]) -> Type:
    if len(shape) == 1 or "gate_inp" in name:
        return Type.F32
    is_finer = re.match(r"blk\.\d*[02468]\.(attn_v|ffn_down)|token_embd|output", name)
    return Type.Q6_K if is_finer else Type.Q4_K


def random_tensor(random: np.random.Generator, shape: tuple[int, ...], kind: Type) -> np.ndarray:
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    if kind == Type.F32:
        return 0.02 * random.standard_normal(shape, np.float32)
    byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
    words = random.bit_generator.random_raw(np.prod(byte_shape) // 8)
    blocks = words.view(np.uint8).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    start, factors = FACTORS[kind]
    blocks[:, start : start + 2 * len(factors)] = np.array(factors, np.float16).view(np.uint8)
    return blocks.reshape(byte_shape)


def stored_shapes(config: dict, architecture: gguf.MODEL_ARCH) -> dict[str, tuple[int, ...]]:
    record_program(checkpoint := RandomCheckpoint(config))
    names, shapes = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]), {}
    for name, weight in checkpoint.weights.items():
        stacked = re.sub(r"(?<=experts)\.\d+", "", name)
        count = (config["num_experts"],) if stacked != name else ()
        shapes[names.get_name(stacked, (".weight",))] = count + weight.shape
    return shapes


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    model = json.loads(Path(hf_hub_download(TOKENIZER_MODEL, "tokenizer.json")).read_bytes())[
        "model"
    ]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + [f"[PAD{id_}]" for id_ in range(len(tokens), size)])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--experts", type=int)
    shapes = [name for name, config in SHAPES.items() if config["model_type"] in ARCHITECTURES]
    parser.add_argument("--shape", choices=shapes, default="mixture-1b")
    options = parser.parse_args()
    changes = {"num_hidden_layers": options.layers, "num_experts": options.experts}
    config = SHAPES[options.shape] | {name: value for name, value in changes.items() if value}
    architecture = ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(options.file, gguf.MODEL_ARCH_NAMES[architecture], use_temp_file=True)
    for key, name in KEYS.items():
        if name in config:
            add = writer.add_uint32 if isinstance(config[name], int) else writer.add_float32
            add(f"{writer.arch}.{key}", config[name])
    add_tokenizer(writer, config["vocab_size"])
    random = np.random.default_rng(0)
    for name, shape in stored_shapes(config, architecture).items():
        kind = type_of(name, shape)
        writer.add_tensor(name, random_tensor(random, shape, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
