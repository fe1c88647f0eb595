"""Compiles every kernel that a model's passes would start, for one GPU, without having it.

python -m tests.compute.cuda.compile_ahead 90 [SHAPE [DTYPE]]
"""

import re
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from benchmarks.random_checkpoint import SHAPES, RandomCheckpoint
from ropeway.compute.cuda import layout
from ropeway.compute.cuda.forward import Forward, lay_out_page
from ropeway.models.families.registry import record_program

MOST_SHARED_BYTES = 99 << 10  # On the smallest of Ampere and Ada.


class AbsentGpu:
    """As much of a driver as compiling asks for."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def main(capability, shape="llama-8b", dtype="bfloat16"):
    driver.set_active(AbsentGpu(int(capability)))
    compiled, run = {}, JITFunction.run

    def only_compile(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        compiled[binary.hash] = binary

    JITFunction.run = only_compile
    program = record_program(RandomCheckpoint(SHAPES[shape] | {"num_hidden_layers": 1}))
    forward = Forward(program, getattr(torch, dtype), torch.device("meta"))
    pages = torch.empty((1, lay_out_page(program)[1]), dtype=getattr(torch, dtype), device="meta")
    for counts in [(1, 1, 1, True), (512, 1, 1)]:
        forward.run(layout.Shape(*counts), pages)

    for binary in compiled.values():
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= MOST_SHARED_BYTES, (binary.name, binary.metadata.shared)
        if binary.name in ("_multiply", "_attend") and dtype == "bfloat16":
            # Were some tiles to take the other instruction, they might round differently.
            ptx, is_hopper = binary.asm["ptx"], capability == "90"
            assert ("wgmma.mma" in ptx, "mma.sync" in ptx) == (is_hopper, not is_hopper)
    kernels = Path(sys.modules[Forward.__module__].__file__).with_name("kernels")
    sources = "".join(path.read_text("utf-8") for path in kernels.glob("*.py"))
    started = set(re.findall(r"launch\(\s*(_\w+)", sources))
    assert {binary.name for binary in compiled.values()} == started
    print(f"{len(compiled)} kernels for sm_{capability} with Triton {triton.__version__}")


if __name__ == "__main__":
    main(*sys.argv[1:])
