"""Packed weights come back from disk bit for bit, or are made again."""

import mmap
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from ropeway.compute.batch import Batch, Sampling
from ropeway.compute.cpu import _native, weight_cache
from ropeway.compute.cpu.executor import CpuExecutor, CpuProgram
from ropeway.compute.cpu.memory import allocate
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


@pytest.fixture(params=["read", "mapped"])
def is_mapped(request, monkeypatch):
    """Cuts even a small model's file into many extents."""
    if request.param == "mapped" and not weight_cache.can_move_pages():
        pytest.skip("This machine reads the weights.")
    monkeypatch.setattr(weight_cache, "_BLOCK_BYTES", mmap.PAGESIZE)
    monkeypatch.setattr(weight_cache, "_EXTENT_BYTES", 3 * mmap.PAGESIZE)
    if request.param == "mapped":
        monkeypatch.setattr(weight_cache, "LEAST_SLOW_BYTES", 0)
    return request.param == "mapped"


def filled_but_for_a_hole():
    memory = allocate(20 * mmap.PAGESIZE + 100)
    memory[:] = np.random.default_rng(0).integers(1, 256, len(memory))
    memory[4 * mmap.PAGESIZE + 7 : 9 * mmap.PAGESIZE - 7] = 0
    return memory


def maps(path):
    return weight_cache.can_move_pages() and str(path) in Path("/proc/self/maps").read_text()


def test_memory_comes_back_and_then_no_longer_needs_the_file(cached, is_mapped, monkeypatch):
    saved = filled_but_for_a_hole()
    cached.save(saved)
    may_settle = threading.Event()
    monkeypatch.setattr(cached._closing, "wait", lambda _: may_settle.wait())
    memory = allocate(len(saved))
    assert cached.restore(memory, 3)
    assert np.array_equal(memory, saved)
    assert maps(cached.path) == is_mapped
    may_settle.set()
    while is_mapped and cached._thread.is_alive():
        assert np.array_equal(memory, saved)
    assert not maps(cached.path)
    cached.path.write_bytes(b"")
    assert np.array_equal(memory, saved)


def test_closing_gives_a_mapped_file_back(cached, is_mapped):
    cached.save(saved := filled_but_for_a_hole())
    assert cached.restore(allocate(len(saved)), 1)
    cached.close()
    assert not maps(cached.path)


@pytest.mark.parametrize("page", [0, 11, 20])
def test_one_wrong_bit_leaves_the_memory_blank(cached, is_mapped, page):
    cached.save(saved := filled_but_for_a_hole())
    content = bytearray(cached.path.read_bytes())
    content[page * mmap.PAGESIZE + 99] ^= 1
    cached.path.write_bytes(content)
    memory = allocate(len(saved))
    assert not cached.restore(memory, 3)
    assert not memory.any()
    assert not maps(cached.path)


@pytest.mark.parametrize("is_long", [False, True])
def test_closing_finishes_only_a_short_write(cached, monkeypatch, is_long):
    monkeypatch.setattr(weight_cache, "_FIRST_ANSWER_S", 60)
    monkeypatch.setattr(weight_cache, "_MOST_BYTES_TO_FINISH", 1000 if is_long else 1 << 30)
    cached.save_later(filled_but_for_a_hole())
    cached.close()
    assert list(cached.path.parent.iterdir()) == ([] if is_long else [cached.path])


def test_16_bit_weights_come_back_compressed_or_not(cached, instruction_set, is_mapped):
    def run(is_restored):
        cpu = _native.Cpu(instruction_set, 1)
        program = CpuProgram(small_transformer(), cpu, "bfloat16", "bfloat16")
        if is_restored:
            program._weights.pack = None
        program.load_weights(CachedWeights(cached.path, "key"))
        with closing(CpuExecutor(None, program, page_count=2)) as executor:
            scored = segment(range(20), sampling=Sampling(top_logprob_count=3))
            return executor.step(Batch([scored]))

    assert run(is_restored=False) == run(is_restored=True)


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
    assert "Could not keep the packed weights" in caplog.text


def test_where_the_cache_is(monkeypatch):
    monkeypatch.setenv("ROPEWAY_CACHE_DIR", "/chosen")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert cache_folder() == Path("/chosen")
    monkeypatch.delenv("ROPEWAY_CACHE_DIR")
    assert cache_folder() == Path("/caches/ropeway")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path.home() / ".cache/ropeway"
