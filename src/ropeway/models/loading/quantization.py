"""Loads a checkpoint as integer weights: from the disk cache, or by calibrating it."""

import json
from importlib import resources

import xxhash

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.executor import CpuProgram
from ropeway.compute.cpu.weight_cache import CachedWeights, cache_folder
from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.checkpoint.sentence_transformers import module_folders
from ropeway.models.families.rope import rotations
from ropeway.models.language_model import LanguageModel
from ropeway.models.loading.quantized_copy import (
    PACKING_VERSION,
    CopyCheckpoint,
    QuantizedCopy,
    current_packing,
    list_packed_shapes,
    read_copy,
    save_copy,
    source_name,
    split_copy_name,
)
from ropeway.text.tokenizer import Tokenizer

_MAX_SAMPLE_TOKENS = 176  # Bounds the work where a tokenizer makes many.
_INT8_SAMPLE_COUNT = 12  # Means and spreads need less text than int4's second moments do.


def calibration_samples(program: Program, tokenizer: Tokenizer, quantize: str) -> list[list[int]]:
    text = (resources.files(__package__) / "calibration.txt").read_text("utf-8")
    length = min(program.max_positions, _MAX_SAMPLE_TOKENS)
    return [
        [id_ % program.vocab_size for id_ in tokenizer.encode(sample)[:length]]
        for sample in text.split("----\n")[: _INT8_SAMPLE_COUNT if quantize == "int8" else None]
    ]


def _dense_digests(checkpoint: Checkpoint) -> list[str]:
    """Of an embedder's dense layers, which are packed too. A copy has its own files of them."""
    folders = [folder for kind, folder in module_folders(checkpoint.path) if kind == "Dense"]
    files = [
        path for dense in map(Checkpoint, folders) for path in (dense.config.path, *dense.paths)
    ]
    return [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in files]


def load_quantized(
    program: CpuProgram,
    model: LanguageModel,
    checkpoint: Checkpoint,
    samples: list[list[int]],
    quantize: str,
) -> None:
    # One file for each checkpoint and format, so that a changed model replaces its old one.
    path_digest = xxhash.xxh3_64_hexdigest(bytes(checkpoint.path.resolve()))
    name = f"{path_digest}-{quantize}-{program.cpu.instruction_set}.weights"
    if isinstance(checkpoint, CopyCheckpoint):
        name = checkpoint.copy.file_name
    source = [checkpoint.config.fields, checkpoint.stamps, rotations(program.program)]
    source += _dense_digests(checkpoint)
    key = json.dumps(
        [PACKING_VERSION, _native.KERNEL_VERSION, name, source, samples], sort_keys=True
    )
    path, key_digest = cache_folder() / name, xxhash.xxh3_128_hexdigest(key.encode())
    program.load_quantized_weights(samples, CachedWeights(path, key))
    saved = read_copy(path)
    is_saved = saved and saved.is_up_to_date(checkpoint, key_digest)
    if path.exists() and model.identity and not is_saved:
        copy = QuantizedCopy(
            model=source_name(split_copy_name(model.name, quantize)[0]),
            quantize=quantize,
            file_name=name,
            packing=current_packing(),
            key_digest=key_digest,
            stamps=checkpoint.stamps,
            identity=model.identity().hex(),
            packed_shapes=list_packed_shapes(checkpoint, program.program),
        )
        save_copy(copy, checkpoint)
