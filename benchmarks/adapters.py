"""Sixteen streams on four LoRA adapters of rank 16, by turns with the same streams on the base."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from random import Random

import numpy as np
from safetensors.numpy import save_file

from ropeway import GenerationRequest, InferenceEngine
from ropeway.bench.workloads import PROMPT_TOKEN_IDS
from ropeway.compute.program import Linear
from ropeway.models.families.registry import record_program
from ropeway.models.loading.opening import open_checkpoint

STREAMS, ADAPTERS, RANK, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 4, 16, 16, 32
RANDOM = Random(0)


def write_adapter(folder: Path, model: str, seed: int) -> Path:
    """Random terms for every linear module but the head, as PEFT's `all-linear` has them."""
    random, tensors = np.random.default_rng(seed), {}
    for op in record_program(open_checkpoint(model, None)).ops[:-1]:
        for weight in op.matrix.weights if isinstance(op, Linear) else ():
            if module := weight.module:
                shapes = {"A": (RANK, weight.shape[1]), "B": (module.output_width, RANK)}
                for factor, shape in shapes.items():
                    values = 0.01 * random.standard_normal(shape, np.float32)
                    tensors[f"{module.name}.lora_{factor}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def tokens_per_s(engine: InferenceEngine, adapters: list[str | None]) -> float:
    requests = [
        GenerationRequest(
            prompt_token_ids=RANDOM.choices(PROMPT_TOKEN_IDS, k=PROMPT_TOKENS),
            adapter=adapters[stream % len(adapters)],
            max_tokens=OUTPUT_TOKENS,
            temperature=0,
            ignore_eos=True,
        )
        for stream in range(STREAMS)
    ]
    started_s = time.perf_counter()
    handles = [engine.submit(request) for request in requests]
    token_count = sum(handle.result().usage.completion_tokens for handle in handles)
    assert token_count == STREAMS * OUTPUT_TOKENS
    return token_count / (time.perf_counter() - started_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=35, help="No round starts after this.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        lora = {
            str(i): write_adapter(Path(scratch, str(i)), flags.model, i) for i in range(ADAPTERS)
        }
        engine = InferenceEngine.from_pretrained(
            flags.model, lora=lora, quantize=flags.quantize, threads=flags.threads, speculate="off"
        )
    with engine:
        tokens_per_s(engine, [*lora])  # A warm-up.
        rounds: list[tuple[float, float]] = []
        deadline_s = time.monotonic() + flags.seconds
        while not rounds or time.monotonic() < deadline_s:
            rounds.append((tokens_per_s(engine, [None]), tokens_per_s(engine, [*lora])))
    base, adapted = map(statistics.median, zip(*rounds, strict=True))
    shares = [with_adapters / without for without, with_adapters in rounds]
    print(
        f"Base {base:.0f} tokens/s, adapters {adapted:.0f}: {statistics.median(shares):.0%} "
        f"({min(shares):.0%} to {max(shares):.0%} over {len(rounds)} rounds)"
    )


if __name__ == "__main__":
    main()
