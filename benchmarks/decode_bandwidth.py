"""Prints how near one stream's decode steps come to the time it takes just to read their bytes.

    python benchmarks/random_checkpoint.py qwen3 --shape qwen3-0.6b
    python benchmarks/decode_bandwidth.py qwen3

Bandwidth drifts within seconds on a shared machine, so a bare read follows every few steps.
"""

import argparse
import time
from statistics import median, quantiles

import numpy as np

from ropeway.compute.batch import SAMPLE, Batch, Sampling, Segment
from ropeway.compute.cpu import _native
from ropeway.compute.cpu.limits import READ_PATTERNS
from ropeway.compute.cpu.machine import open_cpu
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.cpu.weights import matrix_shapes
from ropeway.compute.program import Attention, Experts, multiplied_matrices
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.registry import record_program
from ropeway.models.loading.hub import find_model_folder
from ropeway.models.loading.loader import load_executor

FORMATS = ("bfloat16", "int8", "int4")
PROMPT_TOKENS = 128
STEPS_PER_ROUND = 4


def weight_bytes_per_step(program, weight_format, cpu):
    shapes, total = matrix_shapes(program, _native.Format[weight_format]), 0
    for op in program.ops:
        share = op.active_count / op.scores.width if isinstance(op, Experts) else 1
        total += share * sum(shapes[matrix].byte_count(cpu) for matrix in multiplied_matrices(op))
    is_in_12_bits = weight_format == "bfloat16" and cpu.instruction_set.startswith("avx")
    return total * 12 / 16 if is_in_12_bits else total


def kv_bytes_per_step(program, key_count):
    layers = [op for op in program.ops if isinstance(op, Attention)]
    return sum(
        4 * op.kv_head_count * op.head_dim * min(key_count, op.window or key_count) for op in layers
    )


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def measure(model, weight_format, rounds, cpu, words):
    program = record_program(Checkpoint(find_model_folder(model)))
    quantize = None if weight_format == "bfloat16" else weight_format
    executor = load_executor(model, quantize=quantize, threads=cpu.thread_count)
    fixed_bytes = weight_bytes_per_step(program, weight_format, cpu) + executor.state_slot_bytes
    length = PROMPT_TOKENS + rounds * STEPS_PER_ROUND
    pages = list(range((length // executor.page_tokens + 1) * len(executor.cache_windows)))

    def run(start, end):
        token_ids = [position * 37 % program.vocab_size for position in range(start, end)]
        executor.step(Batch([Segment(token_ids, start, pages, [SAMPLE], Sampling(), state_slot=0)]))

    run(0, PROMPT_TOKENS)  # The first touch of its memory is not timed.
    prefill_rate, samples = PROMPT_TOKENS / seconds(run, 0, PROMPT_TOKENS), []
    for start in range(PROMPT_TOKENS, length, STEPS_PER_ROUND):
        step_s = median(seconds(run, p, p + 1) for p in range(start, start + STEPS_PER_ROUND))
        bandwidth = words.nbytes / min(seconds(cpu.read_memory, words, *p) for p in READ_PATTERNS)
        limit = bandwidth / (fixed_bytes + kv_bytes_per_step(program, start))
        samples.append((1 / step_s, bandwidth / 1e9, 1 / step_s / limit))
    executor.close()
    rates, bandwidths, shares = zip(*samples, strict=True)
    low, middle, high = quantiles(shares)
    print(
        f"| {model} | {weight_format} | {prefill_rate:.0f} | {median(rates):.1f} "
        f"| {median(bandwidths):.0f} | {middle:.0%} ({low:.0%} to {high:.0%}) |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", help="Hub ids or folders")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    cpu, words = open_cpu(options.threads), allocate(1 << 30).view(np.uint32)
    words.fill(1)
    print("| Model | Weights | Prefill tokens/s | Decode tokens/s | GB/s | Share (quartiles) |")
    print("|---|---|--:|--:|--:|--:|")
    for model in options.models:
        for weight_format in options.formats:
            measure(model, weight_format, options.rounds, cpu, words)


if __name__ == "__main__":
    main()
