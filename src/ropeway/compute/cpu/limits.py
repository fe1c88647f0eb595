"""Measures what no kernel on this machine can beat: memory bandwidth and arithmetic peak."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ropeway.compute.cpu.machine import open_cpu, usable_memory_bytes
from ropeway.compute.cpu.memory import allocate

READ_PATTERNS = ((1, 4096), (2, 4096), (4, 4096), (4, 0))
"""Streams to a thread, and bytes fetched ahead in each. Processors differ in which is fastest."""

_READ_BYTES = 1 << 30  # Far more than any cache.
_DOT_ROUNDS = 10_000_000
_TRIES = 5


@dataclass(frozen=True, slots=True)
class MachineLimits:
    read_gb_per_s: float
    float_gflop_per_s: float
    """With bfloat16 dot products where the processor has them, else with float32 multiply-adds."""
    bits16_gop_per_s: float
    """With what multiplies 16-bit weights: the same, but for 16-bit integers on AVX2."""
    int8_gop_per_s: float
    threads: int


def measure_limits(threads: int | None = None) -> MachineLimits:
    """Times loops that only read, or only multiply, and keeps the best of several tries."""
    cpu = open_cpu(threads)
    words = allocate(min(_READ_BYTES, usable_memory_bytes() // 2**23 * 2**21)).view(np.uint32)
    words.fill(1)

    def read(stream_count: int, ahead_bytes: int) -> float:
        cpu.read_memory(words, stream_count, ahead_bytes)
        return words.nbytes

    return MachineLimits(
        read_gb_per_s=max(_best_giga_rate(read, *pattern) for pattern in READ_PATTERNS),
        float_gflop_per_s=_best_giga_rate(cpu.repeat_float_dots, _DOT_ROUNDS),
        bits16_gop_per_s=_best_giga_rate(cpu.repeat_bits16_dots, _DOT_ROUNDS),
        int8_gop_per_s=_best_giga_rate(cpu.repeat_int8_dots, _DOT_ROUNDS),
        threads=cpu.thread_count,
    )


def _best_giga_rate(work: Callable[..., float], *arguments: int) -> float:
    rates = []
    for _ in range(_TRIES):
        started_ns = time.perf_counter_ns()
        amount = work(*arguments)
        rates.append(amount / (time.perf_counter_ns() - started_ns))
    return max(rates)
