"""Threads and memory follow the container's limits, read here from made-up file trees."""

import os
import sys
from pathlib import Path

import pytest

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.machine import default_thread_count, open_cpu, usable_memory_bytes
from ropeway.core.errors import ModelLoadError

GIB = 1 << 30
V1 = "4:cpu,cpuacct:/pod/box\n3:memory:/pod/box\n1:name=systemd:/other\n"
V2 = "0::/pod/box\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Makes the root of a host with 64 GiB free, on which we may use 16 processors."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)

    def write(membership, group_files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in group_files.items()}
        files["proc/self/cgroup"] = membership
        files["proc/meminfo"] = f"MemTotal: 99999999 kB\nMemAvailable:   {64 << 20} kB\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


def v1_quota(folder, quota_us):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota_us}\n", f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        (V2, {"pod/box/cpu.max": "max 100000\n"}, 16),
        (V2, {"pod/box/cpu.max": "150000 100000\n"}, 1),
        (V2, {"pod/box/cpu.max": "20000 100000\n"}, 1),
        (V2, {"pod/box/cpu.max": "9900000 100000\n"}, 16),
        (V2, {"pod/box/cpu.max": "800000 100000\n", "pod/cpu.max": "150000 50000\n"}, 3),
        ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
        (V1, v1_quota("cpu/pod/box", -1), 16),
        (V1, v1_quota("cpu/pod/box", 250000), 2),
        (V1, v1_quota("cpu", 500000), 5),  # Docker mounts the container's own group at the top.
        ("", {}, 16),
    ],
)
def test_threads_follow_the_quota(host, membership, files, threads):
    assert default_thread_count(host(membership, files)) == threads


def test_two_threads_of_one_core_count_once(host):
    root = host(V2, {})
    for cpu in range(16):
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    assert default_thread_count(root) == 8


@pytest.mark.parametrize(
    ("membership", "files", "gibibytes"),
    [
        (V2, {"pod/box/memory.max": "max\n"}, 64),
        (V2, {"pod/box/memory.max": f"{GIB}\n"}, 1),
        (V2, {"pod/box/memory.max": "max\n", "pod/memory.max": f"{2 * GIB}\n"}, 2),
        (V1, {"memory/pod/box/memory.limit_in_bytes": "9223372036854771712\n"}, 64),
        (V1, {"memory/memory.limit_in_bytes": f"{3 * GIB}\n"}, 3),
        (V2, {"pod/box/memory.max": f"{8 * GIB}\n", "pod/box/memory.high": f"{6 * GIB}\n"}, 6),
        (V2, {"pod/memory.max": f"{8 * GIB}\n", "pod/memory.current": f"{5 * GIB}\n"}, 3),
        (V2, {"pod/memory.high": f"{GIB}\n", "pod/memory.current": f"{2 * GIB}\n"}, 0),
        (
            V2,
            {
                "pod/box/memory.max": f"{8 * GIB}\n",
                "pod/box/memory.current": f"{7 * GIB}\n",
                "pod/box/memory.stat": f"anon {GIB}\nfile {6 * GIB}\nshmem {GIB}\n"
                f"inactive_file {3 * GIB}\nactive_file {2 * GIB}\n",
            },
            6,
        ),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": f"{8 * GIB}\n",
                "memory/memory.usage_in_bytes": f"{7 * GIB}\n",
                "memory/memory.stat": f"inactive_file {GIB}\ntotal_inactive_file {3 * GIB}\n",
            },
            4,
        ),
    ],
)
def test_memory_follows_the_limit(host, membership, files, gibibytes):
    assert usable_memory_bytes(host(membership, files)) == gibibytes * GIB


def test_a_system_with_none_of_linuxs_facilities(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert default_thread_count(tmp_path) == os.cpu_count()
    assert usable_memory_bytes(tmp_path) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_the_best_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("ROPEWAY_INSTRUCTION_SET", raising=False)
    assert open_cpu(1).instruction_set == _native.instruction_sets()[0]


@pytest.mark.skipif("avx512_bf16" not in _native.instruction_sets(), reason="needs AVX-512 BF16")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_bfloat16_dot_products_are_preferred_on_amd_alone():
    is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    assert _native.instruction_sets()[0] == ("avx512_bf16" if is_amd else "avx512_vnni")


def test_the_environment_chooses_the_instruction_set(monkeypatch, instruction_set):
    monkeypatch.setenv("ROPEWAY_INSTRUCTION_SET", instruction_set)
    assert open_cpu(1).instruction_set == instruction_set


def test_an_unknown_instruction_set_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("ROPEWAY_INSTRUCTION_SET", "mmx")
    with pytest.raises(ModelLoadError, match=r"ROPEWAY_INSTRUCTION_SET is 'mmx'.*portable"):
        open_cpu(1)
