"""What was made from one model is never used for another: saved state, and quantized weights."""

import os
import shutil
import threading
import time

import pytest

from ropeway import InferenceEngine, ModelLoadError
from ropeway.compute.cpu import _native, numerics
from ropeway.core.cancellation import raise_if_cancelled
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.loading import description
from ropeway.models.loading.description import identity_of
from ropeway.models.loading.loader import load_executor
from tests.support.executor_driver import open_driver
from tests.support.random_families import edit_json

TEXT = list(range(40))


def fingerprint(folder, **options):
    return load_executor(folder, **options).model.fingerprint()


def change_one_weight(folder):
    """In place, and keeping the file's size and modification time."""
    path = max(folder.glob("*.safetensors"))
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\x40\x40")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_copy_matches_whatever_the_threads_and_the_pool(llama, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "copy")
    assert fingerprint(copy, threads=1, kv_cache_tokens=64, max_model_len=32) == fingerprint(llama)


def test_all_that_decides_the_bits_changes_it(copy_of, monkeypatch):
    folder = copy_of("phi3")
    choices = [{}, {"dtype": "float32"}, {"quantize": "int8"}, {"quantize": "int4"}]
    seen = [fingerprint(folder, **options) for options in choices]
    change_one_weight(folder)
    seen.append(fingerprint(folder))
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    seen.append(fingerprint(folder))
    monkeypatch.setattr(numerics, "NUMERICS_VERSION", 0)
    seen.append(fingerprint(folder))
    for instruction_set in _native.instruction_sets()[1:]:
        monkeypatch.setenv("ROPEWAY_INSTRUCTION_SET", instruction_set)
        seen.append(fingerprint(folder))
    assert len(set(seen)) == len(seen)


def test_weights_that_change_before_they_are_identified_are_an_error(llama):
    checkpoint = Checkpoint(llama)
    change_one_weight(llama)
    with pytest.raises(ModelLoadError, match="safetensors has changed since it was loaded"):
        identity_of(checkpoint)


def test_a_failed_load_calls_its_digest_off_and_leaves_no_thread(llama, cache_folder, monkeypatch):
    def until_called_off():
        while True:
            raise_if_cancelled()
            time.sleep(0.001)

    monkeypatch.setattr(description, "raise_if_cancelled", until_called_off)
    edit_json(llama / "generation_config.json", num_beams=2)
    with pytest.raises(ModelLoadError, match="num_beams"):
        load_executor(llama)
    assert not any("digest" in thread.name for thread in threading.enumerate())
    assert not (cache_folder / "digests").exists()


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "float32"}], ids=str)
def test_the_instruction_set_counts_only_for_bfloat16(llama, monkeypatch, options):
    expected = load_executor(llama, **options).model.system_fingerprint()
    monkeypatch.setenv("ROPEWAY_INSTRUCTION_SET", "portable")
    assert load_executor(llama, **options).model.system_fingerprint() == expected


def test_text_and_defaults_change_answers_fingerprints_but_not_the_caches(llama):
    def digests():
        model = load_executor(llama).model
        return model.fingerprint(), model.system_fingerprint()

    (llama / "generation_config.json").write_text("{}")
    seen = [digests()]
    edit_json(llama / "config.json", _name_or_path="elsewhere", transformers_version="9")
    edit_json(llama / "generation_config.json", transformers_version="9", top_p=1)
    assert digests() == seen[0]
    edit_json(llama / "generation_config.json", do_sample=True, temperature=0.5)
    seen.append(digests())
    (llama / "chat_template.jinja").write_text("{{ messages[0].content }}")
    seen.append(digests())
    assert [len(set(each)) for each in zip(*seen, strict=True)] == [1, 3]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_an_engine_that_saves_state_outlasts_its_files(llama, tmp_path, prefix_cache):
    expected = load_executor(llama).model.identity()
    options = {"state_dir": tmp_path / "state", "prefix_cache": prefix_cache}
    with InferenceEngine.from_pretrained(llama, **options) as engine:
        max(llama.glob("*.safetensors")).unlink()
        assert engine.model.identity() == expected


def test_the_weights_are_hashed_once(llama, cache_folder):
    expected = fingerprint(llama)
    note = next((cache_folder / "digests").iterdir())
    note.write_bytes(bytes(16))
    assert fingerprint(llama) != expected
    note.write_bytes(b"cut")
    assert fingerprint(llama) == expected


def test_it_needs_no_cache_folder(llama, monkeypatch):
    expected = fingerprint(llama)
    monkeypatch.setenv("ROPEWAY_CACHE_DIR", str(llama / "config.json"))
    assert fingerprint(llama) == expected


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantized_weights_are_kept_until_the_model_changes(copy_of, cache_folder, quantize):
    def logprobs(**options):
        return open_driver(folder, quantize=quantize, **options).logprobs([TEXT], [40])[0].tolist()

    def assert_made_again(**options):
        made = logprobs(**options)
        assert list(cache_folder.glob("*.weights")) == [file]
        file.unlink()
        assert logprobs(**options) == made != first

    folder = copy_of("phi3")
    first = logprobs()
    [file] = cache_folder.glob("*.weights")
    inode = file.stat().st_ino
    assert logprobs() == first
    assert file.stat().st_ino == inode

    change_one_weight(folder)
    assert_made_again()
    edit_json(folder / "config.json", rms_norm_eps=0.01)
    assert_made_again()
