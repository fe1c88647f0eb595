"""Random checkpoints, saved every way that publishers save them, against transformers."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.quality import reference_logprobs, ropeway_logprobs
from tests.support.checkpoints import POSITIONS, VOCAB_SIZE, edit_json, save_random_model

TEXT = np.random.default_rng(0).integers(VOCAB_SIZE, size=POSITIONS).tolist()
TRAINED = {"factor": 3.0, "original_max_position_embeddings": 32}
ROPE_SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.5},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    {"rope_type": "yarn", **TRAINED},
    {"rope_type": "yarn", "attention_factor": 0.8, "beta_fast": 4, "truncate": False, **TRAINED},
    {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.7, "beta_slow": 0.5, **TRAINED},
]


def logprobs(folder, weight_format="float32"):
    return ropeway_logprobs(folder, [TEXT], weight_format)[0].tolist()


def assert_matches_transformers(folder):
    np.testing.assert_allclose(logprobs(folder), reference_logprobs(folder, [TEXT])[0], atol=1e-4)


def rewrite_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


@pytest.mark.parametrize(
    "fields",
    [
        {"tie_word_embeddings": True, "dtype": "bfloat16"},
        {"dtype": "float16", "shard_size": "50KB"},
        {"attention_bias": True, "num_key_value_heads": 6},
        {"mlp_bias": True, "num_key_value_heads": 1, "hidden_act": "gelu_pytorch_tanh"},
        {"head_dim": 20, "rms_norm_eps": 0.01},
        {"family": "gpt2"},
        {"family": "gpt2", "dtype": "float16", "tie_word_embeddings": False, "n_inner": 50},
        {"family": "gpt2", "dtype": "bfloat16", "activation_function": "gelu"},
        {"family": "gpt2", "scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.01},
        {"family": "gpt2", "scale_attn_weights": False, "activation_function": "relu", "n_head": 8},
    ],
    ids=str,
)
def test_variants(tmp_path, fields):
    assert_matches_transformers(save_random_model(tmp_path, **fields))


@pytest.mark.parametrize("scaling", ROPE_SCALINGS, ids=str)
def test_rope_scalings_in_every_spelling(llama, scaling):
    config = llama / "config.json"
    edit_json(config, rope_parameters=scaling | {"rope_theta": 500.0})
    assert_matches_transformers(llama)
    expected = logprobs(llama)

    oldest = {key.removeprefix("rope_"): value for key, value in scaling.items()}
    for older in (scaling, oldest):
        edit_json(
            config,
            remove=["rope_parameters", "dtype"],
            rope_theta=500,
            rope_scaling=older,
            torch_dtype="float32",
        )
        assert logprobs(llama) == expected


def test_fields_that_old_configs_lack(llama):
    missing = ["rope_parameters", "head_dim", "mlp_bias", "attention_bias", "tie_word_embeddings"]
    edit_json(llama / "config.json", remove=missing, rope_scaling=None)
    assert_matches_transformers(llama)


@pytest.mark.parametrize(("family", "prefix"), [("llama", "model."), ("gpt2", "transformer.")])
def test_tensors_saved_without_their_prefix(tmp_path, family, prefix):
    expected = logprobs(save_random_model(tmp_path, family, tie_word_embeddings=True))
    rewrite_tensors(tmp_path, lambda old: {name.removeprefix(prefix): old[name] for name in old})
    assert logprobs(tmp_path) == expected


def test_a_tied_table_saved_as_the_head(tmp_path):
    expected = logprobs(save_random_model(tmp_path, tie_word_embeddings=True))
    names = {"model.embed_tokens.weight": "lm_head.weight"}
    rewrite_tensors(tmp_path, lambda old: {names.get(name, name): old[name] for name in old})
    assert logprobs(tmp_path) == expected


def test_a_head_that_differs_is_used_though_the_config_ties_it(llama):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(llama)


def test_json_files_with_a_bom_and_crlf(llama):
    expected = logprobs(llama)
    for path in llama.glob("*.json"):
        path.write_text(path.read_text("utf-8") + "\n\n", "utf-8-sig", newline="\r\n")
    assert logprobs(llama) == expected


@pytest.mark.parametrize("weight_format", ["int8", "int4"])
def test_quantized_weights_are_kept_until_the_model_changes(llama, cache_folder, weight_format):
    first = logprobs(llama, weight_format)
    [file] = cache_folder.iterdir()
    inode = file.stat().st_ino
    assert logprobs(llama, weight_format) == first
    assert file.stat().st_ino == inode

    save_random_model(llama, shard_size="200KB", seed=1)
    changed = logprobs(llama, weight_format)
    assert list(cache_folder.iterdir()) == [file]
    file.unlink()
    assert logprobs(llama, weight_format) == changed != first
