"""Random LoRA adapters, in PEFT's files."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file


def write_adapter(folder, shapes, seed=0, **fields):
    """`shapes` has each module's outputs and inputs. Returns what is added to each weight.

    A pattern in `fields` must be the end of a module's name, and no regular expression.
    """
    config = {"peft_type": "LORA", "r": 6, "lora_alpha": 12} | fields
    random, tensors, deltas = np.random.RandomState(seed), {}, {}
    for module, (outputs, inputs) in shapes.items():
        rank, alpha = (
            next(
                (v for end, v in config.get(patterns, {}).items() if module.endswith(f".{end}")),
                usual,
            )
            for patterns, usual in [
                ("rank_pattern", config["r"]),
                ("alpha_pattern", config["lora_alpha"]),
            ]
        )
        down = (random.randn(rank, inputs) / inputs**0.5).astype(np.float32)
        up = (random.randn(outputs, rank) * 0.03).astype(np.float32)
        tensors[f"base_model.model.{module}.lora_A.weight"] = down
        tensors[f"base_model.model.{module}.lora_B.weight"] = up
        deltas[module] = up @ down * (alpha / rank ** (0.5 if config.get("use_rslora") else 1))
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return deltas


def write_tiny_adapter(folder, model):
    write_adapter(folder, projection_shapes(load_file(model / "model.safetensors")))
    return folder


def projection_shapes(tensors):
    return {
        name.removesuffix(".weight"): tensor.shape
        for name, tensor in tensors.items()
        if name.endswith("_proj.weight")
    }
