"""Every family gives transformers' logprobs, and the same bits however it is run."""

import numpy as np
import pytest

from ropeway import GenerationRequest, InferenceEngine
from ropeway.compute.cpu import _native
from tests.support.executor_driver import open_driver
from tests.support.random_families import (
    CASES,
    VOCAB_SIZE,
    reference_logprobs,
    save_random_model,
    with_noisy_matrices,
)

# Long enough that whole blocks of 256 keys leave the longest window.
TEXT = np.random.default_rng(0).integers(VOCAB_SIZE, size=560).tolist()
FAMILIES = [case for case in CASES if "-" not in case and f"{case}_text" not in CASES]
# Each format's error in one product: of weights and inputs together, but in int4 mostly of weights.
NOISE = {None: 0.0024, "int8": 0.01, "int4": 0.1}


def assert_close(logprobs, model, text):
    expected = reference_logprobs(model, text)[: len(logprobs)]
    np.testing.assert_allclose(logprobs, expected, rtol=0, atol=1e-3)


def assert_same_bits(expected, folder, **options):
    """On more threads, in chunks, beside other texts, and with most targets left out."""
    text, threaded = TEXT[: len(expected)], open_driver(folder, threads=3, **options)
    chunked, _, stepped = threaded.logprobs([text, text[::-1][:99], text[:45]], [23, 50, 1])
    np.testing.assert_array_equal(chunked, expected)
    np.testing.assert_array_equal(stepped, expected[:45])
    # The last chunk is one token, whose blocks of keys the threads share.
    last, _ = threaded.logprobs([text, text[:40]], [len(text) - 1, 40], len(text) - 3)
    np.testing.assert_array_equal(last, expected[-3:])


@pytest.mark.parametrize("case", CASES)
def test_a_family_matches_transformers(saved_model, case):
    folder, model = saved_model(case)
    [whole] = open_driver(folder, threads=1).logprobs([TEXT], [len(TEXT)])
    assert_close(whole, model, TEXT)
    assert_same_bits(whole, folder)


@pytest.mark.parametrize("case", FAMILIES)
def test_the_engine_matches_transformers_from_a_cached_prefix(saved_model, case):
    folder, model = saved_model(case)
    prompts = [TEXT[:300], TEXT[:300] + TEXT[:21], TEXT[-101:]]
    requests = [
        GenerationRequest(prompt_token_ids=prompt, max_tokens=20, logprobs=0, seed=1)
        for prompt in prompts
    ]
    options = {"dtype": "float32", "kv_cache_tokens": 1024, "prefill_token_budget": 53}
    with InferenceEngine.from_pretrained(folder, **options) as engine:
        cold, cached = (engine.generate(requests, progress=False) for _ in range(2))
    assert [result.choices for result in cached] == [result.choices for result in cold]
    for prompt, result in zip(prompts, cached, strict=True):
        assert result.usage.cached_tokens >= len(prompt) - 32
        rows = reference_logprobs(model, prompt + result.token_ids)[len(prompt) - 1 : -1]
        logprobs = [token.logprob for token in result.logprobs]
        np.testing.assert_allclose(logprobs, rows[range(20), result.token_ids], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
        ("llama", {"dtype": "float16", "shard_size": "50KB"}),
        ("llama", {"attention_bias": True, "num_key_value_heads": 6}),
        ("llama", {"mlp_bias": True, "num_key_value_heads": 1, "hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"head_dim": 20, "rms_norm_eps": 0.01}),
        ("gpt2", {"dtype": "float16", "tie_word_embeddings": False, "n_inner": 50}),
        ("gpt2", {"dtype": "bfloat16", "activation_function": "gelu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.01}),
        ("gpt2", {"scale_attn_weights": False, "num_attention_heads": 8}),
        ("gpt2", {"activation_function": "relu"}),
        ("qwen3_5_text", {"head_dim": 25}),
        ("lfm2_moe", {"norm_topk_prob": False, "use_expert_bias": False, "num_dense_layers": 0}),
        ("gemma4_text", {"attention_bias": True, "attention_k_eq_v": True}),
        ("gemma4_text", {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": 0}),
    ],
    ids=str,
)
def test_options(tmp_path, case, options):
    model = save_random_model(case, tmp_path, **options)
    [logprobs] = open_driver(tmp_path).logprobs([TEXT[:50]], [50])
    np.testing.assert_allclose(logprobs, reference_logprobs(model, TEXT[:50]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets()[1:])
@pytest.mark.parametrize("case", ["gemma3_text", "qwen3_moe", "qwen3_5_text"])
def test_slower_instruction_sets_match_too(saved_model, case, instruction_set, monkeypatch):
    monkeypatch.setenv("ROPEWAY_INSTRUCTION_SET", instruction_set)
    folder, model = saved_model(case)
    [chunked] = open_driver(folder).logprobs([TEXT[:100]], [70])
    assert_close(chunked, model, TEXT[:100])


@pytest.mark.parametrize("case", FAMILIES)
def test_smaller_formats_stay_close_and_exact(saved_model, case):
    folder, model = saved_model(case)
    text = TEXT[:120]  # Past the length at which transformers takes LongRoPE's long factors.
    expected = reference_logprobs(model, text)
    for quantize, noise in NOISE.items():
        options = {"dtype": "bfloat16", "quantize": quantize}
        [whole] = open_driver(folder, threads=1, **options).logprobs([text], [len(text)])
        noisy = reference_logprobs(with_noisy_matrices(model, noise), text)
        assert np.abs(whole - expected).mean() < 1.5 * np.abs(noisy - expected).mean(), quantize
        assert_same_bits(whole, folder, **options)


def test_yarn_stretches_the_context_past_what_the_config_says(tmp_path):
    model = save_random_model("qwen2", tmp_path, max_position_embeddings=160)
    driver = open_driver(tmp_path)
    assert driver.executor.model.max_model_len == 640
    assert_close(driver.logprobs([TEXT[:200]], [200])[0], model, TEXT[:200])
