"""Loads a checkpoint as integer weights: from the disk cache, or by calibrating it."""

import json
from importlib import resources

import xxhash

from ropeway.compute.cpu.executor import CpuProgram
from ropeway.compute.cpu.weight_cache import CachedWeights, cache_folder
from ropeway.models.checkpoint import Checkpoint
from ropeway.text.tokenizer import Tokenizer

# Raise this with any change to how weights are quantized or laid out, or to the calibration text.
_PACKING_VERSION = 3


def load_quantized(
    program: CpuProgram, checkpoint: Checkpoint, tokenizer: Tokenizer, weight_format: str
) -> None:
    text = (resources.files(__package__) / "calibration.txt").read_text("utf-8")
    max_positions, vocab_size = program.program.max_positions, program.program.vocab_size
    samples = [
        [token_id % vocab_size for token_id in tokenizer.encode(sample)[:max_positions]]
        for sample in text.split("----\n")
    ]
    # One file for each checkpoint and format, so that a changed model replaces its old one.
    path_digest = xxhash.xxh3_64_hexdigest(bytes(checkpoint.path.resolve()))
    name = f"{path_digest}-{weight_format}-{program.cpu.instruction_set}.weights"
    key = json.dumps([_PACKING_VERSION, name, checkpoint.fingerprint(), samples])
    program.load_quantized_weights(samples, CachedWeights(cache_folder() / name, key))
