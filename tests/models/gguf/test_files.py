"""Whole files: their logprobs beside the original checkpoint's, and what is refused."""

import json
import logging
import random
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from ropeway.core.errors import ModelLoadError
from ropeway.models.loading.hub import find_model_folder
from ropeway.models.loading.loader import load_executor
from ropeway.text.tokenizer import Tokenizer
from tests.support.gguf_files import (
    HEAD_DIM,
    TOKENS,
    WIDTH,
    Type,
    held_bytes,
    logprobs,
    model_config,
    random_tensors,
    write_folder,
    write_gguf,
)
from tests.support.tokenizers import encode_chat

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
YARN_KEYS = {"type": "yarn", "factor": 4.0, "original_context_length": 32}


def original_logprobs(folder, config):
    write_folder(folder, config, random_tensors(config))
    (folder / "vocab.json").write_text(json.dumps({text: id_ for id_, text in enumerate(TOKENS)}))
    (folder / "merges.txt").write_text("h e\n")
    return logprobs(folder, dtype="float32")


@pytest.mark.parametrize(
    ("family", "tied", "scaling", "keys"),
    [
        ("llama", False, None, {}),
        ("llama", True, {"rope_type": "linear", "factor": 2}, {"type": "linear", "factor": 2.0}),
        ("qwen2", True, None, {}),
        ("qwen3", False, YARN, YARN_KEYS),
        ("qwen3", False, YARN, YARN_KEYS | {"yarn_attn_factor": 0.878, "yarn_beta_fast": 2.0}),
        (
            "qwen3",
            False,
            YARN | {"attention_factor": (1 + 0.1 * np.log(4)) / 2},
            YARN_KEYS | {"attn_factor": 0.5},
        ),
        ("llama", False, YARN | {"factor": 1, "attention_factor": 0.5}, {"attn_factor": 0.5}),
        ("llama", False, None, {"type": "yarn", "original_context_length": 32}),
        ("llama", False, None, {"type": "linear", "factor": 0.0}),
    ],
)
def test_a_float_file_matches_its_original(tmp_path, family, tied, scaling, keys):
    config = model_config(family, tie_word_embeddings=tied, rope_scaling=scaling)
    fields = {f"{family}.rope.scaling.{key}": value for key, value in keys.items()}
    path = write_gguf(tmp_path / "model.gguf", config, fields=fields)
    expected = original_logprobs(tmp_path, config)
    np.testing.assert_array_equal(logprobs(path, dtype="float32"), expected)


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|end|>", "<end_of_turn>", "</s>", "<|eot_id|>", "<|file_sep|>"], ["<|user|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
    ],
)
def test_end_tokens_are_known_by_their_text_whatever_their_type(tmp_path, ends, others):
    tokens = [*ends, *others, *TOKENS[len(ends + others) :]]
    fields = {"tokens": tokens, "token_type": [1] * len(tokens), "eos_token_id": len(tokens) - 1}
    path = write_gguf(
        tmp_path / "m.gguf", fields={f"tokenizer.ggml.{k}": fields[k] for k in fields}
    )
    model = load_executor(path).model
    found = {tokens[id_] for id_ in model.generation_defaults.eos_token_ids}
    assert found == {*ends, "<|im_end|>", "<|endoftext|>"}
    assert model.tokenizer.encode(f"he{ends[0]}") == [tokens.index("he"), 0]


def test_frequency_divisors_are_applied(tmp_path):
    divisors = {"rope_freqs.weight": (np.full(HEAD_DIM // 2, 4, np.float32), Type.F32)}
    path = write_gguf(tmp_path / "model.gguf", extra=divisors)
    scaling = {"rope_type": "linear", "factor": 4}
    expected = original_logprobs(tmp_path, model_config("llama", rope_scaling=scaling))
    np.testing.assert_array_equal(logprobs(path, dtype="float32"), expected)


def mixed(name):
    types = {"attn_q": "Q5_0", "attn_k": "Q8_0", "1.attn_v": "F16", "ffn_up": "Q5_1"}
    return next((kind for part, kind in types.items() if part in name), "Q4_1")


@pytest.mark.parametrize("types", ["F16", "BF16", "Q8_0", "Q4_0", mixed])
def test_each_type_matches_its_dequantized_weights(tmp_path, types):
    type_of = types if callable(types) else lambda _: types
    path = write_gguf(tmp_path / "model.gguf", type_of=type_of)
    floats = {
        tensor.name: (gguf.dequantize(tensor.data, tensor.tensor_type), Type.F32)
        for tensor in gguf.GGUFReader(path).tensors
    }
    expected = logprobs(write_gguf(tmp_path / "floats.gguf", extra=floats), dtype="float32")
    np.testing.assert_array_equal(logprobs(path, dtype="float32"), expected)
    assert np.abs(logprobs(path) - expected).mean() < 0.06


@pytest.mark.parametrize("type_name", ["IQ2_XXS", "IQ3_S"])
def test_a_type_with_no_kernel_is_expanded(tmp_path, type_name):
    kind, name = Type[type_name], "blk.0.attn_k.weight"
    shape = gguf.quant_shape_to_byte_shape((128, WIDTH), kind)
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    blocks[:, :2] = np.array([5e-4], np.float16).view(np.uint8)

    def file(label, *stored):
        return write_gguf(tmp_path / label, type_of=lambda _: "Q4_0", extra={name: stored})

    path, values = file("stored.gguf", blocks, kind), gguf.dequantize(blocks, kind)
    exact = logprobs(file("floats.gguf", values, Type.F32), dtype="float32")
    np.testing.assert_array_equal(logprobs(path, dtype="float32"), exact)
    expanded = file("expanded.gguf", gguf.quantize(values, Type.Q8_0), Type.Q8_0)
    np.testing.assert_array_equal(logprobs(path), logprobs(expanded))
    blocks[-1, 1] = 0x7C
    with pytest.raises(ModelLoadError, match=f"{name} is damaged"):
        load_executor(file("damaged.gguf", blocks, kind))


@pytest.mark.slow
def test_published_weights_stay_close_in_about_the_files_size(tmp_path):
    """Real activations have outliers, which random weights never make."""
    folder = find_model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = json.loads((folder / "config.json").read_text()) | {"rope_theta": 100_000.0}
    tensors = {n: t.astype(np.float32) for n, t in load_file(folder / "model.safetensors").items()}
    path = write_gguf(tmp_path / "model.gguf", config, tensors, lambda _: "Q4_0")
    prose = (Path(__file__).parents[2] / "data/prose.txt").read_text("utf-8")
    token_ids = Tokenizer.from_folder(folder).encode(prose)[:300]
    expected = logprobs(path, token_ids, dtype="float32")
    assert expected.mean() > -4.5, "the file is no language model"
    assert np.abs(logprobs(path, token_ids) - expected).mean() < 0.06
    assert held_bytes(path) < 1.1 * path.stat().st_size
    path.unlink()


def test_any_part_of_a_split_file_loads_the_whole(tmp_path):
    expected = logprobs(write_gguf(tmp_path / "whole.gguf"))
    write_gguf(tmp_path / "split.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.glob("split-*"))
    np.testing.assert_array_equal(logprobs(parts[1]), expected)
    parts[2].unlink()
    with pytest.raises(ModelLoadError, match=f"Could not read .*{parts[2].name}"):
        load_executor(parts[0])
    with pytest.raises(ModelLoadError, match="one of 3 parts"):
        load_executor(parts[0].rename(tmp_path / "renamed.gguf"))


def test_settings_come_from_the_file_and_not_its_neighbours(tmp_path, caplog):
    (tmp_path / "generation_config.json").write_text('{"top_k": 3}')
    sampling = {"general.sampling.temp": 0.7, "general.sampling.top_p": 0.8}
    path = write_gguf(tmp_path / "model.gguf", type_of=lambda _: "Q4_0", fields=sampling)
    with caplog.at_level(logging.INFO):
        model = load_executor(path).model
    defaults = model.generation_defaults
    assert defaults.sampling == {"temperature": 0.7, "top_p": 0.8}
    assert [TOKENS[id_] for id_ in defaults.eos_token_ids] == ["<|im_end|>", "<|endoftext|>"]
    chat = encode_chat(model.tokenizer, [{"role": "user", "content": "he"}])
    assert [TOKENS[id_] for id_ in chat] == ["he", "<|im_end|>"]
    assert "of Q4_0 weights" in caplog.text


def test_only_a_float_file_can_be_quantized(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEWAY_CACHE_DIR", str(tmp_path))
    path = write_gguf(tmp_path / "floats.gguf")
    assert 0 < np.abs(logprobs(path, quantize="int8") - logprobs(path)).mean() < 0.06
    with pytest.raises(ModelLoadError, match=r"already quantized \(Q8_0\)"):
        load_executor(write_gguf(tmp_path / "q.gguf", type_of=lambda _: "Q8_0"), quantize="int4")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": model_config("mamba")}, '"mamba", but .* llama, mistral3'),
        ({"config": model_config("bert")}, "an embedder .* Give the original"),
        ({"fields": {"llama.pooling_type": 3}}, "an embedder .* Give the original"),
        ({"fields": {"tokenizer.ggml.pre": "viking"}}, '"viking", but .*llama-bpe'),
        ({"fields": {"tokenizer.ggml.pre": None}}, 'pre" is missing'),
        ({"fields": {"tokenizer.ggml.model": "bert"}}, '"bert", but .* gpt2, llama'),
        ({"fields": {"tokenizer.ggml.merges": None}}, "lacks tokenizer.ggml.merges"),
        ({"fields": {"tokenizer.ggml.merges": ["x y"]}}, "tokenizer in .* is damaged"),
        ({"fields": {"llama.rope.scaling.type": "longrope"}}, '"longrope", but .* yarn'),
        ({"fields": {"llama.rope.dimension_count": 32}}, "dimension_count"),
        ({"fields": {"llama.attention.causal": False}}, 'causal" is false'),
        ({"fields": {"general.sampling.mirostat": 2}}, 'mirostat" is 2'),
        ({"fields": {"llama.block_count": 1}}, "the tensor blk.1.attn_k.weight and 8 more"),
        ({"extra": {"output.bias": (np.ones(len(TOKENS), np.float32), Type.F32)}}, "output.bias"),
        ({"fields": {"llama.block_count": 3}}, "lacks the tensor .*layers.2"),
        ({"fields": {"llama.feed_forward_length": 64}}, r"ffn_gate.weight has the shape"),
        (
            {"extra": {"blk.0.ffn_up.weight": (np.zeros((512, 144), np.uint8), Type.NVFP4)}},
            "blk.0.ffn_up.weight is stored as NVFP4, but .* Q4_K, Q5_K, Q6_K",
        ),
        (
            {"extra": {"blk.0.ffn_gate_inp.weight": (np.zeros((8, WIDTH), np.float32), Type.F32)}},
            "ffn_gate_inp.weight, which the model",
        ),
        ({"fields": {"llama.expert_count": 8}}, '"llama.expert_count" is 8'),
        ({"endianess": gguf.GGUFEndian.BIG}, "little-endian"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(ModelLoadError, match=message):
        load_executor(write_gguf(tmp_path / "model.gguf", **changes))


def test_a_path_that_is_no_gguf_file_is_explained(tmp_path):
    with pytest.raises(ModelLoadError, match="no GGUF file at"):
        load_executor(tmp_path / "model.gguf")
    (tmp_path / "model.gguf").write_text("<html>")
    with pytest.raises(ModelLoadError, match="is not a GGUF file"):
        load_executor(tmp_path / "model.gguf")
    with pytest.raises(ModelLoadError, match=r"such as .*model\.gguf"):
        load_executor(tmp_path)


def test_a_cut_or_damaged_file_raises_nothing_but_a_load_error(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", type_of=lambda _: "Q4_0")
    whole, header_bytes = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for length in [*range(4, header_bytes, 97), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(ModelLoadError, match="damaged or incomplete"):
            load_executor(path)
    chance, refusal_count = random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[chance.randrange(header_bytes)] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            load_executor(path, threads=1, kv_cache_tokens=16)
        except ModelLoadError:
            refusal_count += 1
    assert refusal_count > 200
