"""The checks that need a real GPU: parity, exact equality, and speed beside transformers.

    python -m benchmarks.gpu

It downloads nothing, needs the `cuda` and `test` extras, and exits with status 1 if a check of
correctness fails. `--rehearse` runs every step at a toy size, as Triton's interpreter can.

Speed is measured on random weights. The targets, for Llama-3.1-8B's shape on an H100, are: decode
at 75% of the bandwidth limit, prefill at 70% of cuBLAS's bfloat16 rate, and serving twice as fast
as transformers' continuous batching. Our products against cuBLAS's show what the fixed order costs.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers

from benchmarks.random_checkpoint import SHAPES, RandomCheckpoint
from ropeway import GenerationRequest, InferenceEngine
from ropeway.compute.batch import SAMPLE, Batch, Sampling, Segment
from ropeway.compute.cuda.device import Gpu, is_interpreted, why_unusable
from ropeway.compute.cuda.kernels import products
from ropeway.compute.program import Attention, Linear
from ropeway.models.families.registry import record_program
from ropeway.models.loading.cuda_loader import load_on_gpu
from ropeway.models.loading.loader import load_executor
from ropeway.models.loading.options import LoadOptions
from tests.support.random_families import VOCAB_SIZE, reference_logprobs, save_random_model

TOY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


@dataclass(frozen=True)
class Sizes:
    dtype: str = "bfloat16"
    streams: int = 64
    prompt_tokens: int = 128
    output_tokens: int = 128
    prefill_tokens: int = 2048
    checked_tokens: int = 600
    probe_bytes: int = 4 << 30
    repeats: int = 5


REHEARSAL = Sizes("float32", 2, 3, 4, 8, 6, 1 << 16, 1)


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after one run to warm up."""
    samples = []
    for _ in range(repeats + 1):
        started_s = time.perf_counter()
        work()
        if not is_interpreted():
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - started_s)
    return median(samples[1:])


def has_parity(sizes: Sizes) -> bool:
    """Against transformers in float32, on a model with windows, head norms and awkward sizes."""
    text, passed = random.Random(0).choices(range(VOCAB_SIZE), k=sizes.checked_tokens), True
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_model("gemma3_text", Path(folder), num_hidden_layers=3)
        expected = reference_logprobs(model, text)[range(len(text) - 1), text[1:]]
        for dtype in dict.fromkeys(["float32", sizes.dtype]):
            executor = load_executor(folder, device="cuda", dtype=dtype, kv_cache_tokens=1024)
            pages = range(-(-len(text) // 16) * len(executor.cache_windows))
            segment = Segment(text[:-1], 0, pages, text[1:], Sampling())
            logprobs = executor.step(Batch([segment])).logprobs
            # With a target for every row those were decode's kernels. These are prefill's.
            count = len(text) // 3
            prefilled = executor.step(Batch([segment._replace(targets=text[-count:])])).logprobs
            executor.close()
            if not is_interpreted():  # There BLAS multiplies, and rounds by a row's place.
                passed &= (is_exact := prefilled == logprobs[-count:])
                print(f"The same bits in prefill and decode in {dtype}: {is_exact}")
            difference = np.abs(logprobs - expected).mean()
            print(f"Mean logprob difference from transformers in {dtype}: {difference:.2g}")
            passed &= difference <= (0.001 if dtype == "float32" else 0.035)
    return passed


def has_same_bits(engine: InferenceEngine, sizes: Sizes) -> bool:
    """Alone, among others, and with its own answer read back as one long prompt."""
    chance, vocab_size = random.Random(1), engine.model.vocab_size
    requests = [
        GenerationRequest(
            prompt_token_ids=chance.choices(range(vocab_size), k=chance.randint(1, 2) * length),
            max_tokens=sizes.output_tokens // 2,
            ignore_eos=True,
            logprobs=0,
            seed=seed,
            top_p=0.9,
        )
        for seed, length in enumerate(
            [sizes.checked_tokens] + [sizes.prompt_tokens] * sizes.streams
        )
    ]
    together = engine.generate(requests, progress=False)[:3]
    alone = [engine.submit(request).result() for request in requests[:3]]
    whole = [*requests[0].prompt_token_ids, *alone[0].token_ids]
    read_back = replace(requests[0], prompt_token_ids=whole, max_tokens=0, prompt_logprobs=0)
    scores = engine.submit(read_back).result().prompt_logprobs[-len(alone[0].token_ids) :]
    return [r.choices for r in together] == [r.choices for r in alone] and scores == alone[
        0
    ].logprobs


def print_products(program, sizes: Sizes) -> float:
    """What the fixed order costs against cuBLAS. Returns cuBLAS's best rate, in FLOP/s."""
    new = partial(torch.randn, device=Gpu().torch, dtype=getattr(torch, sizes.dtype))
    matrices = [op.matrix for op in program.ops if isinstance(op, Linear)][:4]
    shapes = [(m.output_width << m.gated, m.input_width) for m in matrices]
    copies = max(1, sizes.probe_bytes // 8 // sum(2 * rows * width for rows, width in shapes))
    row_count = -(-sizes.prefill_tokens // products.TILE_TOKENS) * products.TILE_TOKENS
    work = [  # Several copies, or they would be read from the cache.
        (
            products.DeviceMatrix(new(shape), None, False),
            new(row_count, shape[1]),
            new(row_count, shape[0]),
        )
        for shape in shapes * copies
    ]
    partials = new(1 + max(matrix.partial_floats for matrix, *_ in work), dtype=torch.float32)

    def ours(count: int) -> None:
        for matrix, inputs, output in work:
            products.multiply(matrix, inputs, output, partials, count)

    def theirs(count: int) -> None:
        for matrix, inputs, output in work:
            torch.mm(inputs[:count], matrix.weights.T, out=output[:count])

    for count in (1, sizes.streams, sizes.prefill_tokens):
        our_s, their_s = (
            seconds(Gpu().recorded(partial(run, count)), sizes.repeats) for run in (ours, theirs)
        )
        print(f"  Products of {count} rows: {their_s / our_s:.0%} of cuBLAS's speed")
    return 2 * count * sum(matrix.weights.numel() for matrix, *_ in work) / their_s


def serving_requests(sizes: Sizes, vocab_size: int, count: int) -> list[GenerationRequest]:
    fields = {"max_tokens": sizes.output_tokens, "ignore_eos": True, "temperature": 0}
    prompts = (random.choices(range(vocab_size), k=sizes.prompt_tokens) for _ in range(count))
    return [GenerationRequest(prompt_token_ids=prompt, **fields) for prompt in prompts]


def print_decode(engine: InferenceEngine, program, bandwidth: float, sizes: Sizes) -> None:
    matrices = [op.matrix for op in program.ops if isinstance(op, Linear)]
    weight_bytes = sum(2 * m.input_width * (m.output_width << m.gated) for m in matrices)
    layers = [op for op in program.ops if isinstance(op, Attention)]
    key_count = sizes.prompt_tokens + sizes.output_tokens / 2
    kv_bytes = key_count * sum(4 * op.kv_head_count * op.head_dim for op in layers)
    for streams in (1, sizes.streams):
        handles = [*map(engine.submit, serving_requests(sizes, program.vocab_size, streams))]
        next(handles[-1])
        ticks, started_s = engine.stats.ticks, time.perf_counter()
        handles[-1].result()
        tick_s = (time.perf_counter() - started_s) / max(1, engine.stats.ticks - ticks)
        share = (weight_bytes + streams * kv_bytes) / bandwidth / tick_s
        print(
            f"  Decode, {streams} streams: {tick_s * 1000:.2f} ms, {share:.0%} of the limit (75%)"
        )


def print_prefill(executor, program, peak: float, sizes: Sizes) -> None:
    count = sizes.prefill_tokens
    segment = Segment([1] * count, 0, range(-(-count // 16)), [SAMPLE], Sampling())
    elapsed_s = seconds(partial(executor.step, Batch([segment])), sizes.repeats)
    matrices = [op.matrix for op in program.ops[:-1] if isinstance(op, Linear)]
    operations = sum(2 * count * m.input_width * (m.output_width << m.gated) for m in matrices)
    operations += sum(
        2 * count**2 * op.output.width for op in program.ops if isinstance(op, Attention)
    )
    share = operations / elapsed_s / peak
    print(f"  Prefill: {count / elapsed_s:,.0f} tokens/s, {share:.0%} of cuBLAS's rate (70%)")


def transformers_seconds(fields: dict, requests: list[GenerationRequest], sizes: Sizes) -> float:
    config = transformers.AutoConfig.for_model(**fields)
    with Gpu().torch:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, sizes.dtype)
        )
    generation = transformers.GenerationConfig(max_new_tokens=sizes.output_tokens, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=256, max_batch_tokens=2048)

    def serve() -> None:
        prompts = [random.sample(r.prompt_token_ids, sizes.prompt_tokens) for r in requests]
        answers = model.eval().generate_batch(
            prompts, generation, batching, persistent_manager=True
        )
        assert {len(answer.generated_tokens) for answer in answers.values()} == {
            sizes.output_tokens
        }

    try:
        return seconds(serve, 1)
    finally:
        model.destroy_cached_continuous_batching_manager()


def measure(name: str, fields: dict, bandwidth: float, sizes: Sizes) -> bool:
    print(name, flush=True)
    checkpoint = RandomCheckpoint(fields)
    program = record_program(checkpoint)
    peak = print_products(program, sizes)
    options = LoadOptions(dtype=sizes.dtype, kv_cache_tokens=32_768)
    executor = load_on_gpu(name, checkpoint, program, options)
    print_prefill(executor, program, peak, sizes)
    requests = serving_requests(sizes, program.vocab_size, sizes.streams)
    with InferenceEngine(executor, sizes.streams, speculate="off", prefix_cache=False) as engine:
        is_exact = has_same_bits(engine, sizes)
        print(f"  The same bits in every batch: {is_exact}")
        print_decode(engine, program, bandwidth, sizes)
        our_s = seconds(partial(engine.generate, requests, progress=False), 1)
    executor.close()
    rate, lead = (
        sizes.streams * sizes.output_tokens / our_s,
        transformers_seconds(fields, requests, sizes) / our_s,
    )
    print(f"  Serving: {rate:,.0f} tokens/s, {lead:.2f}x transformers' (2x)", flush=True)
    return is_exact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rehearse", action="store_true")
    is_rehearsal = parser.parse_args().rehearse
    sizes = REHEARSAL if is_rehearsal else Sizes()
    if reason := why_unusable(sizes.dtype):
        sys.exit(f"Cannot run: {reason}.")
    device = Gpu()
    probe = torch.ones(sizes.probe_bytes // 4, device=device.torch)
    bandwidth = sizes.probe_bytes / seconds(probe.sum, sizes.repeats)
    del probe
    print(f"{device.name}: {bandwidth / 1e9:,.0f} GB/s read. An H100's targets are in brackets.")
    shapes = {name: SHAPES[name] for name in ("qwen3-0.6b", "llama-8b")}
    if is_rehearsal:
        shapes = {"toy": SHAPES["qwen3-0.6b"] | TOY}
    passed = [has_parity(sizes), *(measure(*shape, bandwidth, sizes) for shape in shapes.items())]
    sys.exit(0 if all(passed) else "A check failed.")


if __name__ == "__main__":
    main()
