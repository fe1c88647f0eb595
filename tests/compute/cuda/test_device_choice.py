import logging
from importlib.util import find_spec

import pytest

from ropeway import ModelLoadError
from ropeway.models.loading import devices
from ropeway.models.loading.loader import load_executor
from tests.support.random_families import save_random_model

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="It needs the cuda extra.")


@needs_triton
@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("qwen3_moe", {}, "qwen3_moe has a mixture of experts"),
        ("lfm2", {}, "lfm2 has recurrent layers"),
        ("granitemoehybrid", {}, "granitemoehybrid has recurrent layers"),
        ("gemma4_text", {}, "gemma4_text has capped logits"),
        ("gpt_oss", {}, "gpt_oss has "),
        ("llama", {"quantize": "int8"}, "int8 weights run only on the CPU"),
        ("llama", {"kv_cache_dtype": "int8"}, "a --kv-cache-dtype other than --dtype"),
    ],
)
def test_what_the_gpu_lacks_is_named(tmp_path, monkeypatch, caplog, family, options, reason):
    monkeypatch.setattr(devices, "AUTO_TRUSTS_CUDA", True)
    monkeypatch.setenv("ROPEWAY_CACHE_DIR", str(tmp_path / "cache"))
    save_random_model(family, tmp_path)
    with pytest.raises(ModelLoadError, match=reason):
        load_executor(tmp_path, device="cuda", **options)
    with caplog.at_level(logging.INFO, "ropeway"):
        assert load_executor(tmp_path, **options).device == "cpu"
    assert f"Using the CPU: {reason}" in caplog.text


def test_more_query_heads_than_a_decode_tile_holds_are_refused(tmp_path):
    heads = {"num_attention_heads": 65, "num_key_value_heads": 1, "head_dim": 2}
    save_random_model("llama", tmp_path, **heads, hidden_size=130)
    with pytest.raises(ModelLoadError, match="over 64 query heads"):
        load_executor(tmp_path, device="cuda")


@needs_triton
@pytest.mark.parametrize(("is_trusted", "device"), [(False, "cpu"), (True, "cuda")])
def test_auto_takes_a_usable_gpu_only_once_it_is_trusted(tmp_path, monkeypatch, is_trusted, device):
    monkeypatch.setattr(devices, "AUTO_TRUSTS_CUDA", is_trusted)
    save_random_model("llama", tmp_path)
    assert load_executor(tmp_path, dtype="float32", kv_cache_tokens=64).device == device


def test_without_the_extra_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    save_random_model("llama", tmp_path)
    with pytest.raises(ModelLoadError, match=r"\[cuda\] extra"):
        load_executor(tmp_path, device="cuda")
