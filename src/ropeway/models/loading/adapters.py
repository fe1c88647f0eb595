"""Gives a program the adapters that `lora` names."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from ropeway.compute.adapter import terms_by_op
from ropeway.compute.cpu.executor import CpuProgram
from ropeway.compute.program import Linear
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.peft import adapts_tower, read_adapter
from ropeway.models.language_model import Adapter


def load_adapters(
    laid_out: CpuProgram, folders: Mapping[str, str | os.PathLike[str]]
) -> dict[str, Adapter]:
    program = laid_out.program
    if not folders:
        return {}
    if program.pools:
        raise ModelLoadError("--lora is for models that generate, not embedders or rerankers.")
    shapes = {
        weight.module.name: (weight.module.output_width, weight.shape[1])
        for op in program.ops
        if isinstance(op, Linear)
        for weight in op.matrix.weights
        if weight.module
    }
    adapters = {}
    for number, (name, folder) in enumerate(folders.items()):
        digest, path = hashlib.sha256(), Path(folder).expanduser()
        for index, term in terms_by_op(program, read_adapter(path, shapes)):
            laid_out.add_low_rank(number, index, term)
            digest.update(f"{index} {term.down.shape} {term.up.shape}".encode())
            for factor in term:
                digest.update(factor.data)
        adapters[name] = Adapter(number, digest.digest(), adapts_tower(path))
    return adapters
