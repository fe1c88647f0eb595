"""Generation defaults, and checkpoints that must be refused with their fault named."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ropeway import GenerationRequest, InferenceEngine
from ropeway.core.errors import ModelLoadError
from ropeway.models.language_model import GenerationDefaults
from ropeway.models.loading.loader import load_executor
from tests.support.random_families import MAX_POSITIONS, VOCAB_SIZE, edit_json


def refusal(model):
    with pytest.raises(ModelLoadError) as caught:
        load_executor(model)
    return str(caught.value)


def last_shard(folder):
    return max(folder.glob("model-*.safetensors"))


def test_a_missing_shard_is_named(llama):
    shard = last_shard(llama)
    shard.unlink()
    assert f"{shard} is missing" in refusal(llama)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(llama, kept_bytes):
    shard = last_shard(llama)
    shard.write_bytes(shard.read_bytes()[:kept_bytes])
    assert f"{shard} is damaged or incomplete" in refusal(llama)


def test_pickled_weights_are_never_loaded(llama):
    for path in llama.glob("model*"):
        path.unlink()
    (llama / "pytorch_model.bin").touch()
    assert "pytorch_model.bin is a pickle" in refusal(llama)


def test_an_adapter_is_not_passed_over(llama):
    (llama / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "adapter_config.json" in refusal(llama)
    (llama / "config.json").unlink()
    assert "adapter_config.json" in refusal(llama)


@pytest.mark.parametrize(
    "name", ["lm_head.bias", "model.layers.0.self_attn.q_proj.lora_A.weight", "score.weight"]
)
def test_a_tensor_that_nothing_reads_is_named(llama, name):
    def add(name):
        save_file(load_file(shard) | {name: np.ones(6, np.float32)}, shard)

    shard = last_shard(llama)
    add("model.layers.0.self_attn.rotary_emb.inv_freq")
    load_executor(llama)
    add(name)
    assert f"the tensor {name}, which" in refusal(llama)


def test_integer_tensors_are_refused(llama):
    shard = last_shard(llama)
    save_file({name: array.astype(np.int8) for name, array in load_file(shard).items()}, shard)
    assert "is stored as I8" in refusal(llama)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_type": "mamba"}, '"mamba", but must be one that Ropeway supports: gemma3, '),
        ({"model_type": None}, '"model_type" is missing'),
        ({"rope_parameters": {"rope_type": "axial"}}, '"axial", but must be one that Ropeway sup'),
        ({"rope_scaling": {"type": "linear"}}, '"factor" is missing'),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, '"factor" is 0'),
        ({"rope_parameters": {"rope_theta": 0}}, '"rope_theta" is 0'),
        ({"rope_scaling": "yarn"}, '"rope_scaling" is "yarn"'),
        ({"hidden_act": "mish"}, '"hidden_act" is "mish"'),
        ({"hidden_size": "72"}, '"hidden_size" is "72"'),
        ({"head_dim": 11}, '"head_dim" is 11, but heads are rotated in pairs'),
        ({"head_dim": None, "num_attention_heads": 8}, "pairs of dimensions, and have 9"),
        ({"num_key_value_heads": 4}, "must divide num_attention_heads"),
        ({"intermediate_size": 99}, "has the shape [100, 72], but config.json implies [99, 72]"),
        ({"num_hidden_layers": 4}, "lack the tensor model.layers.3."),
        ({"quantization_config": {"quant_method": "awq"}}, "(awq), which is not supported. Use"),
        ({"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "quantized (fp8)"),
        ({"num_hidden_layers": 2}, "tensor model.layers.2.input_layernorm.weight and 8 more"),
        ({"partial_rotary_factor": 0.5}, '"partial_rotary_factor" is 0.5, but Ropeway supports'),
        ({"rope_interleaved": True}, '"rope_interleaved" is true'),
        ({"residual_multiplier": 0.22}, '"residual_multiplier" is 0.22'),
        ({"is_causal": False}, "only causal"),
        ({"rope_scaling": {"type": "yarn", "extrapolation_factor": 0}}, '"extrapolation_factor"'),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_run(llama, fields, words):
    edit_json(llama / "config.json", **fields)
    assert words in refusal(llama)


@pytest.mark.parametrize(
    ("case", "fields", "message"),
    [
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention.*sliding_att"),
        ("qwen3", {"layer_types": ["full_attention"]}, "list of 3"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", "long_factor": [1]}}, "list of 8"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "0.2, but .* rotate 3"),
        ("gemma3_text", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "only causal"),
        ("qwen3_moe", {"num_experts_per_tok": 12}, "only 11 experts"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "must divide"),
    ],
)
def test_a_familys_own_fields_are_refused_by_name(copy_of, case, fields, message):
    folder = copy_of(case)
    edit_json(folder / "config.json", **fields)
    with pytest.raises(ModelLoadError, match=message):
        load_executor(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors.index.json"]
)
@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": 1,}', b"\x80"])
def test_a_broken_json_file_is_named(llama, name, content):
    (llama / name).write_bytes(content)
    assert str(llama / name) in refusal(llama)


def test_paths_that_hold_no_model(llama, tmp_path):
    assert "Give the folder" in refusal(llama / "config.json")
    assert "no model folder" in refusal(str(tmp_path / "nowhere"))
    assert "no model folder" in refusal("")
    assert str(tmp_path / "config.json") in refusal(tmp_path)


@pytest.mark.parametrize("option", ["dtype", "quantize"])
def test_an_unknown_format_is_refused(llama, option):
    with pytest.raises(ValueError, match=f"{option} must be"):
        load_executor(llama, **{option: "fp8"})


def test_the_context_is_what_both_the_model_and_the_pool_hold(llama):
    assert load_executor(llama).model.max_model_len == MAX_POSITIONS
    assert load_executor(llama, kv_cache_tokens=32).model.max_model_len == 32


@pytest.mark.parametrize(
    ("published", "expected"),
    [
        ({}, GenerationDefaults((2,))),
        ({"eos_token_id": [7, 2, 9], "top_k": None}, GenerationDefaults((7, 2, 9))),
        ({"eos_token_id": [-1, VOCAB_SIZE]}, GenerationDefaults((2,))),
        ({"do_sample": False, "temperature": 0.7}, GenerationDefaults((2,), {"temperature": 0})),
        (
            {"eos_token_id": 5, "do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9},
            GenerationDefaults((5, 2), {"temperature": 0.6, "top_k": 20, "top_p": 0.9}),
        ),
        (
            {"min_p": 0.1, "repetition_penalty": 1.1, "max_new_tokens": 50},
            GenerationDefaults((2,), {"min_p": 0.1, "repetition_penalty": 1.1}, max_tokens=50),
        ),
    ],
)
def test_generation_defaults(llama, published, expected):
    edit_json(llama / "tokenizer_config.json", eos_token="#")  # Its id is 2.
    (llama / "generation_config.json").write_text(json.dumps(published))
    assert load_executor(llama).model.generation_defaults == expected


def test_the_end_token_is_the_configs_where_the_generation_config_has_none(llama):
    edit_json(llama / "config.json", eos_token_id=9)
    assert load_executor(llama).model.generation_defaults.eos_token_ids == (9,)


def test_published_bans_stops_and_least_lengths_are_applied(llama):
    def answer(**published):
        (llama / "generation_config.json").write_text(json.dumps(published))
        with InferenceEngine.from_pretrained(llama) as engine:
            return engine.generate([request], progress=False)[0]

    a, b, c = range(64, 67)
    request = GenerationRequest("x", max_tokens=4, temperature=0, logit_bias={c: 20})
    assert answer().text == "cccc"
    assert answer(stop_strings=["cc"]).token_ids == [c, c]
    assert len(answer(eos_token_id=c, min_new_tokens=2).token_ids) == 3
    others = [id_ for id_ in range(VOCAB_SIZE) if id_ not in (a, b)]
    request = GenerationRequest("x", max_tokens=4, temperature=0)
    assert answer(suppress_tokens=others, bad_words_ids=[[a]]).text == "bbbb"


def test_generation_defaults_fall_back_on_the_config(llama):
    (llama / "generation_config.json").unlink()
    edit_json(llama / "config.json", eos_token_id=9, top_k=3)
    assert load_executor(llama).model.generation_defaults == GenerationDefaults((9,), {"top_k": 3})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eos_token_id", "</s>"),
        ("temperature", -1),
        ("top_k", 0.5),
        ("top_p", 90),
        ("repetition_penalty", 0),
        ("num_beams", 4),
        ("no_repeat_ngram_size", 3),
        ("typical_p", 0.9),
        ("min_length", 20),
        ("bad_words_ids", [[5, 6]]),
        ("suppress_tokens", "5"),
        ("stop_strings", [""]),
    ],
)
def test_a_bad_generation_default_is_named(llama, name, value):
    edit_json(llama / "generation_config.json", **{name: value})
    assert f'generation_config.json: "{name}"' in refusal(llama)
