"""Loads a checkpoint as integer weights: from the disk cache, or by calibrating it."""

import json
from importlib import resources

import xxhash

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.executor import CpuProgram
from ropeway.compute.cpu.weight_cache import CachedWeights, cache_folder
from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.rope import rotations
from ropeway.text.tokenizer import Tokenizer

# Raise this with any change, outside the kernels, to how weights are quantized or laid out.
_PACKING_VERSION = 3


def calibration_samples(program: Program, tokenizer: Tokenizer) -> list[list[int]]:
    text = (resources.files(__package__) / "calibration.txt").read_text("utf-8")
    return [
        [id_ % program.vocab_size for id_ in tokenizer.encode(sample)[: program.max_positions]]
        for sample in text.split("----\n")
    ]


def load_quantized(
    program: CpuProgram, checkpoint: Checkpoint, samples: list[list[int]], weight_format: str
) -> None:
    # One file for each checkpoint and format, so that a changed model replaces its old one.
    path_digest = xxhash.xxh3_64_hexdigest(bytes(checkpoint.path.resolve()))
    name = f"{path_digest}-{weight_format}-{program.cpu.instruction_set}.weights"
    source = [checkpoint.config.fields, checkpoint.stamps, rotations(program.program)]
    key = json.dumps(
        [_PACKING_VERSION, _native.KERNEL_VERSION, name, source, samples], sort_keys=True
    )
    program.load_quantized_weights(samples, CachedWeights(cache_folder() / name, key))
