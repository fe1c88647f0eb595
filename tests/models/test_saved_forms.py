"""One model, saved in each of the ways that publishers have saved it."""

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from tests.support.executor_driver import open_driver
from tests.support.random_families import CASES, VOCAB_SIZE, edit_json, reference_logprobs

TEXT = np.random.default_rng(0).integers(VOCAB_SIZE, size=60).tolist()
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
PHI3_FACTORS = {
    name: CASES["phi3"][1]["rope_parameters"][name] for name in ("short_factor", "long_factor")
}
OLDER_SPELLINGS = {
    "llama": {"rope_scaling": None, "head_dim": None, "mlp_bias": None, "attention_bias": None},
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


def logprobs(folder):
    return open_driver(folder).logprobs([TEXT], [len(TEXT)])[0].tolist()


def assert_matches_transformers(folder):
    expected = reference_logprobs(transformers.AutoModelForCausalLM.from_pretrained(folder), TEXT)
    np.testing.assert_allclose(logprobs(folder), expected, rtol=0, atol=1e-4)


def rename_tensors(folder, rename):
    path = folder / "model.safetensors"
    save_file({rename(name): tensor for name, tensor in load_file(path).items()}, path)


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


@pytest.mark.parametrize("case", OLDER_SPELLINGS)
def test_older_configs_and_defaults_give_the_same_model(copy_of, case):
    folder = copy_of(case)
    expected = logprobs(folder)
    newer = ["rope_parameters", "layer_types", "no_rope_layers", "num_local_experts"]
    defaulted = [
        "rms_norm_eps",
        "norm_eps",
        "hidden_act",
        "tie_word_embeddings",
        "partial_rotary_factor",
    ]
    edit_json(folder / "config.json", remove=newer + defaulted, **OLDER_SPELLINGS[case])
    assert logprobs(folder) == expected


@pytest.mark.parametrize(("case", "prefix"), [("llama", "model."), ("gpt2", "transformer.")])
def test_tensors_saved_without_their_prefix(copy_of, case, prefix):
    folder = copy_of(case, tie_word_embeddings=True)
    expected = logprobs(folder)
    rename_tensors(folder, lambda name: name.removeprefix(prefix))
    assert logprobs(folder) == expected


def test_a_tied_table_saved_as_the_head(copy_of):
    folder = copy_of("llama", tie_word_embeddings=True)
    expected = logprobs(folder)
    rename_tensors(folder, lambda name: name.replace("model.embed_tokens", "lm_head"))
    assert logprobs(folder) == expected


def test_a_head_that_differs_is_used_though_the_config_ties_it(llama):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(llama)


def test_attn_factor_multiplies_yarns_scale(llama):
    yarn = {"rope_type": "yarn", **TRAINED}
    edit_json(
        llama / "config.json", rope_parameters=yarn | {"attention_factor": 0.5 + 0.05 * np.log(3)}
    )
    expected = logprobs(llama)
    edit_json(llama / "config.json", rope_parameters=yarn | {"attn_factor": 0.5})
    assert logprobs(llama) == expected


def test_a_window_survives_being_saved_as_llama(copy_of):
    folder = copy_of("mistral")
    edit_json(folder / "config.json", sliding_window=20)
    expected = logprobs(folder)
    edit_json(folder / "config.json", model_type="llama")
    assert logprobs(folder) == expected
    edit_json(folder / "config.json", use_sliding_window=False)
    assert logprobs(folder) != expected


def test_json_files_with_a_bom_and_crlf(llama):
    expected = logprobs(llama)
    for path in llama.glob("*.json"):
        path.write_text(path.read_text("utf-8") + "\n\n", "utf-8-sig", newline="\r\n")
    assert logprobs(llama) == expected
