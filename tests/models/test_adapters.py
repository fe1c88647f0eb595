"""LoRA adapters: their arithmetic, their caches, and the kinds that are refused."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ropeway import GenerationRequest, InferenceEngine
from ropeway.compute.batch import NO_ADAPTER, Batch, Sampling, Segment
from ropeway.compute.cpu import _native
from ropeway.core.errors import InvalidRequestError, ModelLoadError
from ropeway.models.loading.loader import load_executor
from tests.support.gguf_files import model_config, random_tensors, write_gguf
from tests.support.lora_files import projection_shapes, write_adapter
from tests.support.random_families import edit_json, reference_logprobs, save_random_model
from tests.support.tiny_models import write_tiny_model

TOKEN_IDS = np.random.RandomState(0).randint(0, 200, 41).tolist()
VARIED = {
    "use_rslora": True,
    "lora_alpha": 4,
    "rank_pattern": {"k_proj": 3, "up_proj": 19, "c_fc": 19},
    "alpha_pattern": {"v_proj": 9, "c_attn": 9},
}
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def scores(executor, *adapters):
    """For each adapter's number, all in one batch, the logprob of each token after the first."""
    size = 3 * len(executor.cache_windows)
    segments = [
        Segment(
            TOKEN_IDS[:-1],
            0,
            range(i * size, (i + 1) * size),
            TOKEN_IDS[1:],
            Sampling(top_logprob_count=0),
            state_slot=i,
            adapter=adapter,
        )
        for i, adapter in enumerate(adapters)
    ]
    return np.reshape(executor.step(Batch(segments)).logprobs, (len(adapters), -1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    tensors = load_file(write_tiny_model(folder / "base", "llama") / "model.safetensors")
    shapes = projection_shapes(tensors)
    write_adapter(folder / "a", shapes, **VARIED)
    write_adapter(folder / "b", {k: v for k, v in shapes.items() if "v_proj" in k}, seed=1)
    return folder


@pytest.mark.parametrize("case", ["llama", "gpt2", "phi3", "lfm2", "qwen3_5_moe_text"])
def test_an_adapter_gives_what_transformers_does_with_it_merged(case, tmp_path):
    import torch
    from transformers.pytorch_utils import Conv1D

    model = save_random_model(case, tmp_path / "base")
    weights = {
        name: module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    }
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # It may be tied.
    weights["lm_head"] = model.lm_head.weight.data
    shapes = {name: weight.shape for name, weight in weights.items()}
    for name, delta in write_adapter(tmp_path / "a", shapes, **VARIED).items():
        weights[name] += torch.from_numpy(delta)
    expected = reference_logprobs(model, TOKEN_IDS)[np.arange(40), TOKEN_IDS[1:]]
    options = {"dtype": "float32", "threads": 1, "kv_cache_tokens": 256}
    executor = load_executor(tmp_path / "base", lora={"a": tmp_path / "a"}, **options)
    adapted, base = scores(executor, 0, NO_ADAPTER)
    assert np.abs(adapted - expected).max() < 1e-3 < 0.05 < np.abs(base - expected).max()


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_bits_are_the_same_in_a_mixed_batch_in_every_format(folder, instruction_set, monkeypatch):
    monkeypatch.setenv("ROPEWAY_INSTRUCTION_SET", instruction_set)
    lora, exact = {"a": folder / "a", "b": folder / "b"}, None
    for options in ({"dtype": "float32"}, {}, {"quantize": "int8"}):
        options |= {"kv_cache_tokens": 256}
        executor = load_executor(folder / "base", lora=lora, threads=2, **options)
        mixed = scores(executor, 0, NO_ADAPTER, 1, 0)
        plain = scores(load_executor(folder / "base", threads=1, **options), NO_ADAPTER)
        alone = [scores(executor, 0), plain, scores(executor, 1), scores(executor, 0)]
        assert np.array_equal(mixed, np.concatenate(alone))
        exact = mixed if exact is None else exact
        assert np.abs(mixed[0] - exact[0]).mean() < 0.2 * np.abs(exact[1] - exact[0]).mean()
    with pytest.raises(ValueError, match="no such adapter"):
        scores(executor, 2)


def test_an_adapter_adds_no_error_to_that_of_int4(folder):
    options = {"lora": {"a": folder / "a"}, "threads": 1, "kv_cache_tokens": 256}
    exact = scores(load_executor(folder / "base", dtype="float32", **options), 0, NO_ADAPTER)
    executor = load_executor(folder / "base", quantize="int4", **options)
    mixed = scores(executor, 0, NO_ADAPTER)
    assert np.array_equal(mixed, [*scores(executor, 0), *scores(executor, NO_ADAPTER)])
    adapted_error, base_error = np.abs(mixed - exact).mean(axis=1)
    assert adapted_error < 1.25 * base_error < np.abs(mixed[1] - exact[0]).mean()


def test_an_adapter_fits_the_permuted_rows_of_a_gguf_file(tmp_path):
    config = model_config("llama")
    tensors = random_tensors(config)
    deltas = write_adapter(tmp_path / "a", projection_shapes(tensors))
    merged = {
        name: (tensor + deltas.get(name.removesuffix(".weight"), 0)).astype(np.float32)
        for name, tensor in tensors.items()
    }
    write_gguf(tmp_path / "merged.gguf", config, merged, lambda _: "F32")
    options = {"threads": 1, "kv_cache_tokens": 256}
    expected = scores(load_executor(tmp_path / "merged.gguf", dtype="float32", **options), -1)
    for kind, dtype, share in (("F32", "float32", 1e-3), ("Q8_0", "bfloat16", 0.2)):
        write_gguf(path := tmp_path / f"{kind}.gguf", config, tensors, lambda _, kind=kind: kind)
        executor = load_executor(path, dtype=dtype, lora={"a": tmp_path / "a"}, **options)
        adapted, base = np.abs(scores(executor, 0, NO_ADAPTER) - expected).mean(axis=1)
        assert adapted < share * base


def test_cached_prompts_go_by_an_adapters_contents(folder, tmp_path):
    def ask(adapter):
        request = GenerationRequest(
            prompt_token_ids=TOKEN_IDS, max_tokens=4, temperature=0, logprobs=0, adapter=adapter
        )
        result = engine.submit(request).result()
        return result.usage.cached_tokens, result.choices[0].logprobs

    options = {"threads": 1, "kv_cache_tokens": 512, "state_dir": tmp_path}
    lora = {"a": folder / "a", "b": folder / "b"}
    with InferenceEngine.from_pretrained(folder / "base", lora=lora, **options) as engine:
        a, base, again = ask("a"), ask(None), ask("a")
        assert (a[0], base[0], again) == (0, 0, (32, a[1]))
        assert a[1] != base[1]
        with pytest.raises(
            InvalidRequestError, match=r"'c' does not exist.*This model has 'a', 'b'"
        ):
            ask("c")
    swapped = {"a": folder / "b", "b": folder / "a"}
    with InferenceEngine.from_pretrained(folder / "base", lora=swapped, **options) as engine:
        assert (ask("a")[0], ask("b")) == (0, again)


@pytest.mark.parametrize(
    ("fields", "tensors", "words"),
    [
        ({"peft_type": "IA3"}, {}, '"peft_type" is "IA3"'),
        ({"use_dora": True}, {}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"bias": "all"}, {}, '"bias" is "all"'),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"some_later_variant": {"a": 1}}, {}, "some_later_variant"),
        ({"rank_pattern": {"(": 2}}, {}, "no regular expression"),
        ({"r": 7}, {}, "lora_A has the shape"),
        ({}, {"model.embed_tokens.lora_embedding_A": 1}, "embed_tokens.lora_embedding_A"),
        ({}, {"model.layers.0.mlp.experts.0.up_proj.lora_A.weight": 1}, "experts.0.up_proj"),
        ({}, {f"{QUERY}.lora_B.weight": None}, "q_proj.lora_B is missing"),
        ({}, {f"{QUERY}.lora_A.weight": np.nan}, "NaN"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(folder, tmp_path, fields, tensors, words):
    adapter = shutil.copytree(folder / "a", tmp_path / "a")
    edit_json(adapter / "adapter_config.json", **fields)
    saved = load_file(adapter / "adapter_model.safetensors")
    for name, value in tensors.items():
        old = saved.pop(name, np.ones((2, 2), np.float32))
        saved |= {} if value is None else {name: np.full_like(old, value)}
    save_file(saved, adapter / "adapter_model.safetensors")
    with pytest.raises(ModelLoadError, match=re.escape(words)):
        load_executor(folder / "base", lora={"a": adapter}, threads=1)


def test_the_gpu_takes_no_adapter(folder):
    with pytest.raises(ModelLoadError, match="--lora runs only on the CPU"):
        load_executor(folder / "base", lora={"a": folder / "a"}, device="cuda")
