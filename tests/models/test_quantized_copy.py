"""A quantized copy whose originals are gone."""

import os
import shutil

import pytest

from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import FileStamp
from ropeway.models.loading.loader import load_executor
from ropeway.models.loading.opening import require_local
from tests.support.executor_driver import open_driver
from tests.support.gguf_files import model_config, random_tensors, write_folder


def logprobs(model, **options):
    return open_driver(model, **options).logprobs([list(range(5, 25))], [20])[0].tolist()


def identities(model, **options):
    described = load_executor(model, kv_cache_tokens=16, **options).model
    return described.identity(), described.fingerprint()


@pytest.mark.parametrize("case", ["gpt2", "qwen3_moe", "qwen3_5"])
def test_it_gives_the_same_bits_and_finds_the_same_state(copy_of, case):
    folder = copy_of(case, dtype="bfloat16", shard_size="200KB")
    expected = logprobs(folder, quantize="int4")
    expected_identities = identities(folder, quantize="int4")
    shutil.rmtree(folder)
    assert logprobs(folder, quantize="int4") == expected
    assert identities(f"{folder}:int4") == expected_identities
    for quantize in (None, "int8"):
        with pytest.raises(ModelLoadError, match="ropeway pull"):
            require_local(folder, quantize)


def test_a_tied_head_that_was_saved_twice(llama):
    config = model_config("llama", tie_word_embeddings=True)
    tensors = random_tensors(config)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    expected = logprobs(write_folder(llama, config, tensors), quantize="int8")
    for file in llama.glob("*.safetensors"):
        file.unlink()
    assert logprobs(f"{llama}:int8") == expected


def test_only_what_a_killed_writer_left_is_cleared_away(llama, cache_folder):
    cache_folder.mkdir(exist_ok=True)
    names = ("killed.ropeway-part", "growing.ropeway-part", "download.part")
    killed, growing, foreign = (cache_folder / name for name in names)
    for file in (killed, growing, foreign):
        file.touch()
    for file in (killed, foreign):
        os.utime(file, (0, 0))
    load_executor(llama, quantize="int8", kv_cache_tokens=16)
    assert set(cache_folder.glob("*part")) == {growing, foreign}


def test_a_damaged_one_is_never_run(llama, cache_folder):
    load_executor(llama, quantize="int8", kv_cache_tokens=16)
    shutil.rmtree(llama)
    [file] = cache_folder.glob("*.weights")
    file.write_bytes(b"?" + file.read_bytes()[1:])
    with pytest.raises(ModelLoadError, match=r"damaged .* ropeway pull .* --quantize int8"):
        load_executor(llama, quantize="int8", kv_cache_tokens=16)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_its_small_files_are_checked_too_and_made_again(llama, cache_folder, tmp_path, name):
    expected = logprobs(llama, quantize="int8")
    [file] = cache_folder.glob(f"*.model/{name}")
    whole = file.read_bytes()
    file.write_bytes(whole[:-1] + b"\0")
    away = llama.rename(tmp_path / "away")
    with pytest.raises(ModelLoadError, match=r"ropeway pull .* --quantize int8"):
        require_local(llama, "int8")
    with pytest.raises(ModelLoadError):
        load_executor(llama, quantize="int8", kv_cache_tokens=16)
    away.rename(llama)
    assert logprobs(llama, quantize="int8") == expected
    assert file.read_bytes() == whole


def test_it_follows_edits_to_the_small_files_of_its_originals(llama, cache_folder):
    def text_digest():
        return load_executor(llama, quantize="int8", kv_cache_tokens=16).model.text_digest

    before = text_digest()
    (llama / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    expected = text_digest()
    assert expected != before
    [manifest] = cache_folder.glob("*.model/manifest.json")
    stamp = FileStamp.of(manifest)
    text_digest()
    assert FileStamp.of(manifest) == stamp
    shutil.rmtree(llama)
    assert text_digest() == expected
