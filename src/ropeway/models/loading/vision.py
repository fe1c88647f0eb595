"""Gives a checkpoint that has a vision half its rules for images, and a tower that loads on use."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ropeway.compute.cpu import _native
from ropeway.compute.tower import TileEncoder, Tower
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import Checkpoint, FileStamp
from ropeway.models.families.registry import vision_half
from ropeway.models.loading.options import LoadOptions
from ropeway.models.vision.processor import ImageProcessor
from ropeway.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


def read_image_processor(
    checkpoint: Checkpoint, tokenizer: Tokenizer, options: LoadOptions
) -> ImageProcessor | None:
    """None if the model reads only text, as one with an unusable vision half still can."""
    if not (checkpoint.has_vision_weights and (half := vision_half(checkpoint.config))):
        return None
    try:
        processor: ImageProcessor = half.read_processor(checkpoint, options.max_image_tokens)
        for token in (processor.placeholder, processor.image_token):
            if token not in tokenizer.added_token_ids:
                raise ModelLoadError(f"The tokenizer lacks {token}.")
    except ModelLoadError as error:
        _log.warning("This model will read only text. %s", error)
        return None
    return processor


def lazy_tower(
    checkpoint: Checkpoint, processor: ImageProcessor, cpu: _native.Cpu, options: LoadOptions
) -> TileEncoder:
    """A tower is bound by arithmetic, which int4 would hardly speed up, so int8 stands in."""
    from ropeway.compute.cpu.tower import CpuTower

    record = partial(_record_tower, checkpoint.path, checkpoint.stamps)
    return CpuTower(
        record,
        processor.normalization,
        cpu,
        "int8" if options.quantize else options.dtype,
        options.dtype,
    )


def _record_tower(folder: Path, stamps: Sequence[FileStamp]) -> Tower:
    checkpoint = Checkpoint(folder)
    if checkpoint.stamps != stamps or not (half := vision_half(checkpoint.config)):
        raise ModelLoadError(f"{folder} has changed since it was loaded. Load it again.")
    tower: Tower = half.record_tower(checkpoint)
    return tower
