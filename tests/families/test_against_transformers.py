"""Every family gives transformers' logprobs, and the same bits however it is run."""

import json
import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from ropeway.compute.cpu import _native
from ropeway.core.errors import ModelLoadError
from ropeway.models.loader import load_executor
from tests.support.executor_driver import Driver
from tests.support.random_families import CASES, VOCAB_SIZE, reference_logprobs, with_noisy_matrices

# Long enough that whole blocks of 256 keys leave the longest window.
TEXT = np.random.default_rng(0).integers(VOCAB_SIZE, size=560).tolist()


def driver(folder, **options):
    return Driver(load_executor(folder, **{"dtype": "float32", "kv_cache_tokens": 2048} | options))


def assert_same_bits(expected, folder, **options):
    """On more threads, in chunks, beside other texts, and with most targets left out."""
    text, threaded = TEXT[: len(expected)], driver(folder, threads=3, **options)
    chunked, _, stepped = threaded.logprobs([text, text[::-1][:99], text[:45]], [23, 50, 1])
    np.testing.assert_array_equal(chunked, expected)
    np.testing.assert_array_equal(stepped, expected[:45])
    # The last chunk is one token, whose blocks of keys the threads share.
    last, _ = threaded.logprobs([text, text[:40]], [len(text) - 1, 40], len(text) - 3)
    np.testing.assert_array_equal(last, expected[-3:])


@pytest.mark.parametrize("case", CASES)
def test_a_family_matches_transformers(saved_model, case):
    folder, model = saved_model(case)
    [whole] = driver(folder, threads=1).logprobs([TEXT], [len(TEXT)])
    np.testing.assert_allclose(whole, reference_logprobs(model, TEXT), rtol=0, atol=1e-3)
    assert_same_bits(whole, folder)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets()[1:])
@pytest.mark.parametrize("case", ["gemma3_text", "qwen3_moe", "qwen3_5_text"])
def test_slower_instruction_sets_match_too(saved_model, case, instruction_set, monkeypatch):
    monkeypatch.setenv("ROPEWAY_INSTRUCTION_SET", instruction_set)
    folder, model = saved_model(case)
    [chunked] = driver(folder).logprobs([TEXT[:100]], [70])
    np.testing.assert_allclose(chunked, reference_logprobs(model, TEXT[:100]), rtol=0, atol=1e-3)


# Each format's error in one product: of weights and inputs together, but in int4 mostly of weights.
@pytest.mark.parametrize(("quantize", "noise"), [(None, 0.0024), ("int8", 0.01), ("int4", 0.1)])
@pytest.mark.parametrize("case", ["gemma3_text", "qwen3_moe", "qwen3_5_text", "lfm2"])
def test_smaller_formats_stay_close_and_exact(saved_model, case, quantize, noise):
    folder, model = saved_model(case)
    text, options = TEXT[:120], {"dtype": "bfloat16", "quantize": quantize}
    [whole] = driver(folder, threads=1, **options).logprobs([text], [len(text)])
    expected = reference_logprobs(model, text)
    noisy = reference_logprobs(with_noisy_matrices(model, noise), text)
    assert np.abs(whole - expected).mean() < 1.5 * np.abs(noisy - expected).mean()
    assert_same_bits(whole, folder, **options)


def test_longrope_takes_its_short_factors_when_the_context_is_short(saved_model):
    folder, model = saved_model("phi3")
    text = TEXT[:100]
    [short], [long] = (driver(folder, max_model_len=n).logprobs([text], [100]) for n in (100, 101))
    np.testing.assert_allclose(short, reference_logprobs(model, text), rtol=0, atol=1e-3)
    np.testing.assert_allclose(long, reference_logprobs(model, TEXT)[:100], rtol=0, atol=1e-3)


def respelled(folder, destination, *dropped, **added):
    shutil.copytree(folder, destination)
    fields = json.loads((folder / "config.json").read_text())
    fields = {name: value for name, value in fields.items() if name not in dropped}
    (destination / "config.json").write_text(json.dumps(fields | added))
    return destination


PHI3_FACTORS = {
    name: value
    for name, value in CASES["phi3"][1]["rope_parameters"].items()
    if name.endswith(("t_factor", "g_factor"))
}
OLDER_SPELLINGS = {
    "qwen2": {
        "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 160}
    },
    "phi3": {"rope_scaling": {"type": "su", **PHI3_FACTORS}, "partial_rotary_factor": 0.75},
    "smollm3": {},
    "gemma3_text": {
        "rope_scaling": {"rope_type": "linear", "factor": 8},
        "sliding_window_pattern": 3,
    },
    "qwen3_moe": {"num_experts": 11},
    "qwen3_5_text": {},
    "lfm2": {"block_ff_dim": 100, "intermediate_size": 1},
}


@pytest.mark.parametrize("case", OLDER_SPELLINGS)
def test_older_configs_and_defaults_give_the_same_model(saved_model, case, tmp_path):
    folder, _ = saved_model(case)
    newer = ["rope_parameters", "layer_types", "no_rope_layers", "num_local_experts"]
    defaulted = [
        "rms_norm_eps",
        "norm_eps",
        "hidden_act",
        "tie_word_embeddings",
        "partial_rotary_factor",
    ]
    older = respelled(folder, tmp_path / "older", *newer, *defaulted, **OLDER_SPELLINGS[case])
    np.testing.assert_array_equal(*(driver(f).logprobs([TEXT[:60]], [60]) for f in (folder, older)))


@pytest.mark.parametrize(
    ("case", "fields", "message"),
    [
        ("qwen3", {"model_type": "mamba"}, '"mamba".*supports: gemma3.*qwen3_moe'),
        ("qwen3", {"rope_parameters": {"rope_type": "axial"}}, '"axial".*yarn, longrope'),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "awq.*int8 or int4"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention.*sliding_att"),
        ("qwen3", {"layer_types": ["full_attention"]}, "list of 3"),
        ("qwen3", {"head_dim": 21}, "cannot rotate 21"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", "long_factor": [1]}}, "list of 8"),
        ("gemma3_text", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "only causal"),
        ("qwen3_moe", {"num_experts_per_tok": 12}, "only 11 experts"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "must divide"),
    ],
)
def test_what_cannot_run_is_refused_by_name(saved_model, case, fields, message, tmp_path):
    with pytest.raises(ModelLoadError, match=message):
        load_executor(respelled(saved_model(case)[0], tmp_path / "changed", **fields))


def test_a_model_larger_than_the_machine_is_refused_before_it_is_read(saved_model, tmp_path):
    width = 1 << 15  # With the largest vocabulary, the table alone is a sparse file of 1.1 TB.
    fields = {"vocab_size": 1 << 24, "hidden_size": width, "attention_bias": False}
    folder = respelled(saved_model("qwen3")[0], tmp_path / "huge", **fields)
    larger = {VOCAB_SIZE: 1 << 24, 72: width}
    header, end = {}, 0
    for name, tensor in load_file(folder / "model.safetensors").items():
        shape = [larger.get(size, size) for size in tensor.shape]
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    with pytest.raises(ModelLoadError, match=r"weights need 1\d{3}\.\d+ GB.*--quantize"):
        load_executor(folder)
    shutil.rmtree(folder)
