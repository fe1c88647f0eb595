"""Packed copies make a load quick, and change nothing else."""

import os
import shutil
import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

from ropeway.cli.main import app
from ropeway.compute.batch import Batch, Sampling
from ropeway.compute.cpu import weight_cache
from ropeway.compute.cpu.weights import PackedWeights
from ropeway.core.errors import ModelLoadError
from ropeway.models.loading import hub, library, packed_copy
from ropeway.models.loading.loader import load_executor
from tests.support.gguf_files import model_config, random_tensors, write_folder, write_gguf
from tests.support.kernel_rig import segment
from tests.support.tokenizers import byte_level_backend


@pytest.fixture(autouse=True)
def even_small_models(monkeypatch):
    for module in (weight_cache, packed_copy):
        monkeypatch.setattr(module, "LEAST_SLOW_BYTES", 0)


@pytest.fixture
def load(monkeypatch):
    """Gives a model's results, and whether its weights were packed."""
    packed, pack = [], PackedWeights.pack
    monkeypatch.setattr(PackedWeights, "pack", lambda *a: packed.append(pack(*a)))

    def load(model, **options):
        packed.clear()
        with closing(load_executor(model, kv_cache_tokens=64, threads=1, **options)) as executor:
            scored = segment(range(20), sampling=Sampling(top_logprob_count=3))
            return executor.step(Batch([scored])), bool(packed)

    return load


def write_model(folder, scale=1):
    config = model_config("llama", vocab_size=512)
    tensors = {name: tensor * scale for name, tensor in random_tensors(config).items()}
    byte_level_backend().save(str(write_folder(folder, config, tensors) / "tokenizer.json"))
    return folder


def kept():
    return sorted(os.path.basename(name) for name, _ in packed_copy.packed_copies())


@pytest.mark.parametrize("kind", ["bfloat16", "float32", "gguf"])
def test_a_second_load_packs_nothing_and_gives_the_same_bits(load, tmp_path, kind):
    model, options = write_model(tmp_path / "a"), {"dtype": kind}
    if kind == "gguf":
        model, options = tmp_path / "q4.gguf", {}
        write_gguf(model, type_of=lambda _: "Q4_0")
    results, was_packed = load(model, **options)
    assert was_packed
    assert load(model, **options) == (results, False)


def test_new_weights_or_new_code_replace_the_copy(load, tmp_path, cache_folder, monkeypatch):
    old, _ = load(write_model(tmp_path / "a"))
    shutil.rmtree(tmp_path / "a")
    new, was_packed = load(write_model(tmp_path / "a", scale=2))
    assert was_packed
    assert new != old
    monkeypatch.setattr(packed_copy, "_SOURCE_DIGEST", "upgraded")
    assert load(tmp_path / "a") == (new, True)
    assert len(list(cache_folder.rglob("*.weights"))) == 1


def test_only_copies_that_have_long_been_unused_make_room(
    load, tmp_path, cache_folder, monkeypatch
):
    a, b, c = (write_model(tmp_path / name) for name in "abc")
    load(a)
    [file] = cache_folder.rglob("*.weights")
    monkeypatch.setenv("ROPEWAY_PACKED_CACHE_GB", str(2.5 * file.stat().st_size / 1e9))
    load(b), load(c)
    assert kept() == ["a", "b"]
    (abandoned := file.with_suffix(".ropeway-part")).write_bytes(b"of a killed process")
    for each in cache_folder.rglob("*.*"):
        os.utime(each, (0, time.time() - 2 * 86_400))
    load(a), load(c)
    assert kept() == ["a", "c"]
    assert not abandoned.exists()


@pytest.mark.parametrize("obstacle", ["turned off", "unwritable", "full"])
def test_no_room_only_loses_the_gain(load, tmp_path, monkeypatch, obstacle):
    model = write_model(tmp_path / "a")
    if obstacle == "turned off":
        monkeypatch.setenv("ROPEWAY_PACKED_CACHE_GB", "0")
    elif obstacle == "unwritable":
        monkeypatch.setenv("ROPEWAY_CACHE_DIR", str(model / "config.json"))
    else:
        usage = shutil.disk_usage(tmp_path)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    results, _ = load(model)
    assert load(model) == (results, True)
    assert kept() == []


def test_a_bad_limit_is_named(load, tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEWAY_PACKED_CACHE_GB", "20GB")
    with pytest.raises(ModelLoadError, match="ROPEWAY_PACKED_CACHE_GB must be a number"):
        load(write_model(tmp_path / "a"))


def test_copies_are_listed_shown_and_removed_but_not_served(load, tmp_path, monkeypatch):
    def run(*words):
        result = CliRunner().invoke(app, words)
        assert result.exit_code == 0, result.exception
        return result.stdout

    repository = tmp_path / "hub/models--acme--tiny"
    for module in (hub, library):
        monkeypatch.setattr(module, "hub_cache", lambda: repository.parent)
    (repository / "snapshots").mkdir(parents=True)
    write_model(repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    load("acme/tiny"), load(own := write_model(tmp_path / "own"))
    names = [line.split()[0] for line in run("list").splitlines()[1:]]
    assert names == [f"{own}:packed", "acme/tiny", "acme/tiny:packed"]
    assert library.runnable_names() == ["acme/tiny"]
    assert "packed copy" in run("show", "acme/tiny")
    run("rm", f"{own}:packed")
    assert kept() == ["tiny"]
    assert (own / "config.json").exists()
    run("rm", "acme/tiny", "--yes")
    assert kept() == []
