"""What publishers' checkpoints hold that transformers does not write."""

import math

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ropeway import ModelLoadError
from tests.support.executor_driver import open_driver
from tests.support.random_families import VOCAB_SIZE, edit_json, save_random_model

TEXT = np.random.default_rng(0).integers(VOCAB_SIZE, size=60).tolist()


def logprobs(folder, **options):
    return open_driver(folder, **options).logprobs([TEXT], [len(TEXT)])[0]


def test_gemma4_in_the_older_spelling_and_with_unused_keys(copy_of):
    folder = copy_of("gemma4_text", attention_k_eq_v=True, num_global_key_value_heads=3)
    expected = logprobs(folder)
    older = {"global_head_dim": 44, "num_global_key_value_heads": 3}
    edit_json(folder / "config.json", remove=["per_layer_config"], **older)
    tensors = load_file(folder / "model.safetensors")
    for name in ("k_proj", "v_proj", "k_norm"):
        stored = tensors[f"model.layers.0.self_attn.{name}.weight"]
        tensors[f"model.layers.3.self_attn.{name}.weight"] = stored
    save_file(tensors, folder / "model.safetensors")
    np.testing.assert_array_equal(logprobs(folder), expected)


def test_granite_in_the_older_spelling(copy_of):
    folder = copy_of("granitemoehybrid")
    expected = logprobs(folder)
    edit_json(
        folder / "config.json",
        layer_types=["mamba", "attention", "mamba"],
        position_embedding_type="nope",
        num_experts_per_tok=0,
        time_step_limit=[0.0, math.inf],
    )
    np.testing.assert_array_equal(logprobs(folder), expected)


def test_gpt_oss_in_mxfp4(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    save_random_model("gpt_oss", tmp_path, hidden_size=96, intermediate_size=64)
    path, random = tmp_path / "model.safetensors", np.random.default_rng(0)
    expanded, packed = load_file(path), load_file(path)
    for name in [name for name in packed if name.endswith("_proj")]:
        count, input_width, output_width = packed.pop(name).shape
        shape = (count, output_width, input_width // 32)
        parts = (
            random.integers(0, 256, (*shape, 16), np.uint8),
            random.integers(120, 123, shape, np.uint8),
        )
        packed[f"{name}_blocks"], packed[f"{name}_scales"] = parts
        floats = convert_moe_packed_tensors(*map(torch.from_numpy, parts), dtype=torch.float32)
        expanded[name] = floats.numpy()
    save_file(expanded, path)
    expected = logprobs(tmp_path)
    float_bytes = open_driver(tmp_path, dtype="bfloat16", quantize="int8").executor.memory_bytes

    save_file(packed, path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    np.testing.assert_array_equal(logprobs(tmp_path), expected)
    for quantize in (None, "int8"):
        error = np.abs(logprobs(tmp_path, dtype="bfloat16", quantize=quantize) - expected).mean()
        assert error < 0.05, quantize
    assert (
        open_driver(tmp_path, dtype="bfloat16", quantize="int8").executor.memory_bytes < float_bytes
    )
    quantized = logprobs(tmp_path, quantize="int8")
    path.unlink()
    np.testing.assert_array_equal(logprobs(tmp_path, quantize="int8"), quantized)


@pytest.mark.parametrize(
    ("case", "field", "value"),
    [
        ("granitemoehybrid", "mamba_n_groups", 2),
        ("granitemoehybrid", "mamba_n_heads", 7),
        ("granitemoehybrid", "time_step_limit", [0.0, 0.1]),
        ("granitemoehybrid", "final_logit_softcapping", 30),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 4),
        ("gemma4_text", "vocab_size_per_layer_input", 300),
        ("gemma4_text", "residual_multiplier", 0.5),
    ],
)
def test_what_would_change_the_answers_is_refused_by_name(copy_of, case, field, value):
    folder = copy_of(case)
    edit_json(folder / "config.json", **{field: value})
    with pytest.raises(ModelLoadError, match=f'"{field}" is'):
        open_driver(folder)
