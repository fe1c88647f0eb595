"""Quantized weights come back from disk bit for bit, or are made again."""

from pathlib import Path

import pytest

from ropeway.compute.batch import Batch, Sampling
from ropeway.compute.cpu import _native, weight_cache
from ropeway.compute.cpu.executor import CpuExecutor, CpuProgram
from ropeway.compute.cpu.weight_cache import CachedWeights, cache_folder
from tests.support.kernel_rig import VOCAB_SIZE, segment, small_transformer

SAMPLES = [list(range(VOCAB_SIZE)), [3, 1, 4, 1, 5, 9, 2, 6]]
OTHER_SAMPLES = [list(range(40, 0, -1))]


def results(cached, samples=SAMPLES, weight_format="int4", instruction_set=None, threads=1):
    cpu = _native.Cpu(instruction_set or _native.instruction_sets()[0], threads)
    program = CpuProgram(small_transformer(), cpu, weight_format, "bfloat16")
    program.load_quantized_weights(samples, cached)
    batch = Batch([segment(range(20), sampling=Sampling(top_logprob_count=3))])
    return CpuExecutor(None, program, page_count=2).step(batch)


@pytest.fixture
def cached(tmp_path):
    return CachedWeights(tmp_path / "new folder" / "model.weights", "key")


@pytest.mark.parametrize("weight_format", ["int8", "int4"])
def test_a_hit_gives_the_same_bits(cached, instruction_set, weight_format):
    made = results(cached, SAMPLES, weight_format, instruction_set)
    # Other samples would give other weights, so these can only have come from the file.
    assert results(cached, OTHER_SAMPLES, weight_format, instruction_set) == made
    assert list(cached.path.parent.iterdir()) == [cached.path]


def test_threads_read_a_file_of_many_pieces(cached, monkeypatch):
    made = results(cached)
    monkeypatch.setattr(weight_cache, "_READ_BYTES", 1001)
    assert results(cached, OTHER_SAMPLES, threads=3) == made


def test_another_key_misses(cached):
    made = results(cached)
    assert results(CachedWeights(cached.path, "other key"), OTHER_SAMPLES) != made


def test_the_thread_count_does_not_change_the_weights(cached):
    results(cached, threads=1)
    made = cached.path.read_bytes()
    cached.path.unlink()
    results(cached, threads=3)
    assert cached.path.read_bytes() == made


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[: len(content) // 2],
        lambda content: content + b"\0",
        lambda content: content[:999] + bytes([content[999] ^ 1]) + content[1000:],
        lambda content: b"\xff" * len(content),
    ],
    ids=["empty", "one byte short", "half", "one byte long", "one bit", "overwritten"],
)
def test_a_damaged_file_is_made_again(cached, damage):
    made = results(cached)
    content = cached.path.read_bytes()
    cached.path.write_bytes(damage(content))
    assert results(cached) == made
    assert cached.path.read_bytes() == content


def test_a_folder_that_cannot_be_written_costs_only_a_warning(cached, caplog):
    made = results(cached)
    assert results(CachedWeights(cached.path / "under a file", "key")) == made
    assert "Could not keep the quantized weights" in caplog.text


def test_where_the_cache_is(monkeypatch):
    monkeypatch.setenv("ROPEWAY_CACHE_DIR", "/chosen")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert cache_folder() == Path("/chosen")
    monkeypatch.delenv("ROPEWAY_CACHE_DIR")
    assert cache_folder() == Path("/caches/ropeway")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path.home() / ".cache/ropeway"
