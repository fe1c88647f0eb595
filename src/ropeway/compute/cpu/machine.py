"""What this process may use: instruction set, cores and memory, within its container's limits."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ropeway.compute.cpu import _native
from ropeway.core.errors import ModelLoadError

INSTRUCTION_SET_VARIABLE = "ROPEWAY_INSTRUCTION_SET"
MAX_THREADS = 1024


class Node(NamedTuple):
    """A NUMA node, its processors that we may use, and how many of a pool's threads run there."""

    id: int
    cpus: list[int]
    thread_count: int


def open_cpu(threads: int | None = None, instruction_set: str | None = None) -> _native.Cpu:
    """Kernels and threads of the caller's own, for measurements. Models borrow the `Device`'s."""
    threads = threads or default_thread_count()
    nodes = [_native.Node(*node) for node in spread_over_nodes(threads)]
    return _native.Cpu(instruction_set or choose_instruction_set(), threads, nodes)


def choose_instruction_set() -> str:
    """The best kernels that this processor runs, or those that the environment asks for."""
    supported = _native.instruction_sets()
    chosen = os.environ.get(INSTRUCTION_SET_VARIABLE) or supported[0]
    if chosen not in supported:
        raise ModelLoadError(
            f"{INSTRUCTION_SET_VARIABLE} is {chosen!r}, but this processor runs only "
            f"{', '.join(supported)}."
        )
    return chosen


def default_thread_count(root: Path = Path("/")) -> int:
    """One per physical core that we may run on, and no more than the CPU quota keeps busy."""
    limits = [_core_count(root), MAX_THREADS]
    for folder in _control_groups(root, "cpu"):
        quota_and_period = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        # Rounded down: a throttled thread holds up all the others.
        if len(quota_and_period) == 2 and quota_and_period[0] > 0:
            limits.append(quota_and_period[0] // quota_and_period[1])
    return max(1, min(limits))


def spread_over_nodes(thread_count: int, root: Path = Path("/")) -> list[Node]:
    """Each NUMA node's share of the threads, by its share of our processors.

    Decoding needs the bandwidth of every node's memory. With only one node, or too few threads to
    give each two, there are no shares, and the system places the threads.
    """
    cpus_by_node = {}
    for folder in (root / "sys/devices/system/node").glob("node[0-9]*"):
        ranges = re.findall(r"(\d+)(?:-(\d+))?", _read(folder / "cpulist"))
        cpus = {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}
        if cpus := cpus & os.sched_getaffinity(0):
            cpus_by_node[int(folder.name.removeprefix("node"))] = sorted(cpus)
    if len(cpus_by_node) < 2 or thread_count < 2 * len(cpus_by_node):
        return []
    nodes = []
    cpus_left, threads_left = sum(map(len, cpus_by_node.values())), thread_count
    for node_id, node_cpus in sorted(cpus_by_node.items()):
        if share := round(threads_left * len(node_cpus) / cpus_left):
            nodes.append(Node(node_id, node_cpus, share))
        cpus_left, threads_left = cpus_left - len(node_cpus), threads_left - share
    return nodes


def usable_memory_bytes(root: Path = Path("/")) -> int:
    """The memory that is available on the machine, or left in the container if that is less."""
    available = re.search(r"MemAvailable:\s*(\d+) kB", _read(root / "proc/meminfo"))
    total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [int(available[1]) * 1024 if available else total_bytes]
    for folder in _control_groups(root, "memory"):
        used_bytes = _unreclaimable_bytes(folder)
        # Past `memory.high` a process is not killed, but throttled until it is of no use.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += [limit - used_bytes for limit in _numbers(folder / name)]
    return max(0, min(limits))


def _unreclaimable_bytes(folder: Path) -> int:
    """What a cgroup uses, less the caches that the kernel drops on demand: a download, say."""
    if used := _numbers(folder / "memory.current"):
        caches = "active_file|inactive_file|slab_reclaimable"
    else:
        used = _numbers(folder / "memory.usage_in_bytes")
        caches = "total_active_file|total_inactive_file"
    cached = re.findall(rf"^(?:{caches}) (\d+)$", _read(folder / "memory.stat"), re.MULTILINE)
    return max(0, sum(used) - sum(map(int, cached)))


def _core_count(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our cgroup and all those above it, under either version of cgroups."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            below_mount = Path(group.lstrip("/"))
            yield from (mount / part for part in (below_mount, *below_mount.parents))


def _read(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"-?\d+", _read(path))]
