"""Writes a llama checkpoint in the compressed-tensors W8A8 format, for vLLM.

Weights get one int8 scale per output row; activations are quantized per token as it runs.
"""

import argparse
import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
QUANTIZATION_CONFIG = {
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
    "format": "int-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": INT8 | {"strategy": "channel", "dynamic": False},
            "input_activations": INT8 | {"strategy": "token", "dynamic": True},
        }
    },
}


def quantized(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    converted = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            weight = tensor.astype(np.float32)
            scale = np.abs(weight).max(axis=1, keepdims=True).clip(min=1e-8) / 127
            converted[name] = np.rint(weight / scale).astype(np.int8)
            converted[f"{name}_scale"] = scale
    return converted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with one model.safetensors")
    parser.add_argument("destination", type=Path)
    options = parser.parse_args()
    tensors = quantized(load_file(options.source / "model.safetensors"))
    shutil.copytree(
        options.source, options.destination, ignore=shutil.ignore_patterns("*.safetensors")
    )
    save_file(tensors, options.destination / "model.safetensors", {"format": "pt"})
    config = json.loads((options.source / "config.json").read_bytes())
    config["quantization_config"] = QUANTIZATION_CONFIG
    (options.destination / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
