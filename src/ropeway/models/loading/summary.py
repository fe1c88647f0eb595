"""What a model's files say of it, read without loading or downloading it."""

import os
from dataclasses import dataclass
from pathlib import Path

import xxhash

from ropeway.compute.program import Embed, multiplied_matrices
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.registry import record_program
from ropeway.models.language_model import Task
from ropeway.models.loading.opening import open_checkpoint, require_local
from ropeway.models.loading.options import LoadOptions
from ropeway.models.loading.pooler import read_pooler
from ropeway.models.loading.quantized_copy import CopyCheckpoint, copies_of, split_copy_name
from ropeway.models.loading.vision import read_image_processor
from ropeway.models.vision.processor import ImageProcessor
from ropeway.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelSummary:
    """A model's architecture, sizes and files."""

    checkpoint: Checkpoint
    family: str
    task: Task
    parameter_count: int
    """Those in its matrices, which are all but a sliver."""
    context_tokens: int
    hidden_size: int
    quantization: str | None
    weight_files: list[Path]
    size_bytes: int
    modified_s: float

    def image_processor(self, tokenizer: Tokenizer) -> ImageProcessor | None:
        return read_image_processor(self.checkpoint, tokenizer, LoadOptions())

    @property
    def parameter_size(self) -> str:
        """Such as 135M or 1.7B."""
        count = self.parameter_count
        return f"{count / 1e9:.1f}B" if count >= 999_500_000 else f"{count / 1e6:.3g}M"

    @property
    def digest(self) -> str:
        """A name for this version of the files, and no checksum of their contents."""
        return xxhash.xxh3_128_hexdigest(repr((self.weight_files, self.modified_s)).encode())


def summarize(model: str | os.PathLike[str], quantize: str | None = None) -> ModelSummary:
    """Raises `ModelLoadError` if the model is not on this machine, or cannot run."""
    model, quantize = split_copy_name(model, quantize)
    require_local(model, quantize)
    checkpoint = open_checkpoint(model, quantize)
    program = record_program(checkpoint)
    tables = [op.table for op in program.ops if isinstance(op, Embed)]
    matrices = tables + [matrix for op in program.ops for matrix in multiplied_matrices(op)]
    weights = {weight for matrix in matrices for weight in matrix.weights}
    files = checkpoint.paths
    if isinstance(checkpoint, CopyCheckpoint):
        files = [checkpoint.copy.path]
    elif quantize and (copies := copies_of(model, quantize)):
        files = [copies[0].path]
    return ModelSummary(
        checkpoint,
        checkpoint.config.fields["model_type"],
        read_pooler(checkpoint, program).task if program.pools else "generation",
        sum(weight.shape[0] * weight.shape[1] for weight in weights),
        program.max_positions,
        tables[0].input_width,
        quantize or "/".join(checkpoint.block_types) or None,
        files,
        sum(map(os.path.getsize, files)),
        max(map(os.path.getmtime, files)),
    )
