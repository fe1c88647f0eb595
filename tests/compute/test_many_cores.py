"""Work for many threads and NUMA nodes, on machines that are only described."""

import os

import numpy as np
import pytest

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.machine import spread_over_nodes
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.program import Matrix, Norm
from tests.compute.test_experts import mixture
from tests.support.kernel_rig import (
    Rig,
    described_nodes,
    end_with_probe,
    noise,
    program_fed_with,
    segment,
    small_transformer,
    weight,
)

BEST = _native.instruction_sets()[0]
TWO_SOCKETS = {0: "0-15,32-47", 1: "16-31,48-63"}


@pytest.mark.parametrize(
    ("cpu_lists", "allowed", "threads", "shares"),
    [
        (TWO_SOCKETS, range(64), 32, {0: 16, 1: 16}),
        (TWO_SOCKETS, range(64), 7, {0: 4, 1: 3}),
        (TWO_SOCKETS, range(64), 3, {}),
        (TWO_SOCKETS, range(16), 16, {}),
        (TWO_SOCKETS, range(4, 20), 16, {0: 12, 1: 4}),
        (TWO_SOCKETS, range(17), 4, {0: 4}),
        ({0: "0-3", 2: "4-7", 3: "", 10: "8,9-11"}, range(12), 12, {0: 4, 2: 4, 10: 4}),
        ({}, range(8), 8, {}),
    ],
)
def test_threads_are_spread_as_our_processors_are(
    tmp_path, monkeypatch, cpu_lists, allowed, threads, shares
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    for node_id, cpu_list in cpu_lists.items():
        folder = tmp_path / f"sys/devices/system/node/node{node_id}"
        folder.mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpu_list}\n")
    nodes = spread_over_nodes(threads, tmp_path)
    assert [(node.id, node.thread_count) for node in nodes] == list(shares.items())
    cpus = [cpu for node in nodes for cpu in node.cpus]
    assert len(set(cpus)) == len(cpus)
    assert set(cpus) <= set(allowed)


def test_a_node_gets_the_weights_that_its_threads_multiply():
    shape = _native.MatrixShape(_native.Format.int8, 4096, 4096, False)  # 8 huge pages

    def placed(cpu):
        return _native.Matrix(cpu, shape, allocate(shape.byte_count(cpu))).place_on_nodes(cpu)

    assert placed(_native.Cpu(BEST, 4, described_nodes(1, 2, 1))) == [0, 0, 1, 1, 1, 1, 2, 2]
    assert placed(_native.Cpu(BEST, 4)) == []
    with pytest.raises(ValueError, match="nodes do not fit"):
        _native.Cpu(BEST, 4, described_nodes(1, 2))


@pytest.mark.parametrize("thread_counts", [(1, 2), (5, 3, 1, 10)], ids=str)
@pytest.mark.parametrize("row_count", [1, 100])
def test_nodes_and_teams_change_no_bit(thread_counts, row_count):
    rows = noise(np.random.default_rng(1), row_count, 70)
    whole = segment([0] * row_count)
    for program in (small_transformer(), mixture(rows)[0]):
        rig = Rig(program, BEST, "int4", sum(thread_counts), nodes=described_nodes(*thread_counts))
        np.testing.assert_array_equal(rig.probe(whole), Rig(program, BEST, "int4").probe(whole))


def test_the_log_shows_a_task_for_every_thread():
    random = np.random.default_rng(1)
    program, value = program_fed_with(noise(random, 16, 64))
    output = program.linear(value, Matrix((weight(noise(random, 512, 64)),)))
    rig = Rig(end_with_probe(program, output), BEST, threads=16)
    expected = rig.probe(segment([0] * 16))
    rig.cpu.start_log()
    np.testing.assert_array_equal(rig.probe(segment([0] * 16)), expected)
    jobs = rig.cpu.end_log()
    for name in ("encode", "multiply"):
        job = next(job for job in jobs if job.name == name)
        assert len(job.task_seconds) >= 16
        assert sum(job.task_seconds) > 0


@pytest.mark.parametrize("integers", ["int8", "int4"])
@pytest.mark.parametrize("row_count", [1, 3])
def test_threads_that_share_the_encoding_of_a_row_change_no_bit(
    instruction_set, integers, row_count
):
    random = np.random.default_rng(1)
    rows = noise(random, row_count, 1300)
    rows[1:2, 700] = np.nan
    program, value = program_fed_with(rows)
    norm = Norm(weight(noise(random, 1300)), 1e-5) if row_count == 1 else None
    # The head is always in 8 bits, so this product comes before it.
    output = program.linear(value, Matrix((weight(noise(random, 40, 1300)),)), norm=norm)
    whole, program = segment([0] * row_count), end_with_probe(program, output)
    rig = Rig(program, instruction_set, integers, threads=13)
    rig.cpu.start_log()
    np.testing.assert_array_equal(
        rig.probe(whole), Rig(program, instruction_set, integers).probe(whole)
    )
    assert "encode_in_parts" in [job.name for job in rig.cpu.end_log()]
