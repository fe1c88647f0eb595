"""Sets Ropeway's end-to-end time against the least that this machine could take.

A workload's limit is the larger of bytes / bandwidth and operations / peak. Both rates are measured
just before and after each sample, by bare loops, since they drift on a shared machine.
"""

import argparse
import asyncio
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from contenders import WIDTHS, Setting, ropeway
from decode_bandwidth import weight_bytes_per_step
from processes import Server

from ropeway.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS, Workload, decode, serving
from ropeway.compute.cpu.limits import MachineLimits, measure_limits
from ropeway.compute.cpu.machine import open_cpu
from ropeway.compute.program import Attention, Linear
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.registry import record_program
from ropeway.models.loading.hub import find_model_folder

FORMATS = {16: "bfloat16", 8: "int8", 4: "int4"}


@dataclass(frozen=True)
class Costs:
    """What a llama model cannot do without. Operations are a multiplication and an addition."""

    weight_bytes: int
    kv_bytes_per_key: int
    operations_per_token: int
    operations_per_output: int  # The head, and the last layer from its attention on.
    operations_per_key: int

    @classmethod
    def of(cls, model: str, width: int) -> "Costs":
        program = record_program(Checkpoint(find_model_folder(model)))
        matrices = [op.matrix for op in program.ops if isinstance(op, Linear)]
        operations = [2 * m.input_width * m.output_width * (1 + m.gated) for m in matrices]
        attentions = [op for op in program.ops if isinstance(op, Attention)]
        return cls(
            weight_bytes_per_step(program, FORMATS[width], open_cpu(1)),
            sum(4 * op.kv_head_count * op.head_dim for op in attentions),
            sum(operations[:-4]),
            sum(operations[-4:]),
            sum(4 * op.output.width for op in attentions[:-1]),
        )


def limit_tokens_per_s(workload: Workload, costs: Costs, width: int, rates: MachineLimits) -> float:
    prompt, steps = workload.prompt_tokens, workload.output_tokens - 1
    decode_keys = steps * (prompt + steps / 2)
    tokens, outputs, keys = steps, steps, decode_keys
    if workload.measure is not decode:
        tokens, outputs, keys = tokens + prompt, outputs + 1, keys + prompt * prompt / 2
    matrix_rate = rates.bits16_gop_per_s if width == 16 else rates.int8_gop_per_s
    matrix_operations = tokens * costs.operations_per_token + outputs * costs.operations_per_output
    compute_ns = (
        matrix_operations / matrix_rate + keys * costs.operations_per_key / rates.float_gflop_per_s
    )
    read_bytes = outputs * costs.weight_bytes / workload.streams
    read_ns = (read_bytes + decode_keys * costs.kv_bytes_per_key) / rates.read_gb_per_s
    counted = outputs if workload.measure in (decode, serving) else prompt
    return counted * 1e9 / max(compute_ns, read_ns)


async def measure_width(width: int, options: argparse.Namespace, log: Path) -> None:
    costs = Costs.of(options.model, width)
    setting = Setting(options.model, Path(), options.threads, width)
    server = Server(ropeway(setting, WORKLOADS["serving"]), log)
    try:
        await server.start()
        after = measure_limits(options.threads)
        for name in options.workloads:
            workload, samples = WORKLOADS[name], []
            await workload.warm_up(server.target)
            for _ in range(options.rounds):
                achieved = next(iter((await workload.run(server.target)).values()))
                before, after = after, measure_limits(options.threads)
                limit = fmean(
                    limit_tokens_per_s(workload, costs, width, r) for r in (before, after)
                )
                samples.append((achieved, limit, achieved / limit))
            achieved, limit, share = map(median, zip(*samples, strict=True))
            print(
                f"| {width} | {name} | {achieved:,.0f} | {limit:,.0f} | {share:.0%} |", flush=True
            )
    finally:
        await server.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a llama checkpoint")
    add("--widths", nargs="+", type=int, choices=WIDTHS, default=WIDTHS)
    add("--workloads", nargs="+", choices=DEFAULT_WORKLOADS, default=DEFAULT_WORKLOADS)
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=2)
    options = parser.parse_args()
    print("| Bits | Workload | Tokens/s | Limit | Share |\n|---|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        for width in options.widths:
            asyncio.run(measure_width(width, options, Path(folder) / "server.log"))


if __name__ == "__main__":
    main()
