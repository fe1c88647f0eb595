"""Gemma 3's vision half: SigLIP over an image squeezed into one square, whose tokens see all."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ropeway.compute.program import Given, Matrix, Norm, Value
from ropeway.compute.tower import Tower
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.vision import VisionEncoder, siglip_config
from ropeway.models.vision.processor import (
    ImageProcessor,
    Layout,
    pixel_settings,
    read_preprocessor,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_END = "<end_of_image>"
_MODULES = ("vision_tower.vision_model.", "vision_tower.", "multi_modal_projector.")


@dataclass(frozen=True, kw_only=True)
class Gemma3Processor(ImageProcessor):
    """Every image has the same number of tokens."""

    is_bidirectional = True

    side_pixels: int
    side_tokens: int

    @property
    def markers(self) -> tuple[str, ...]:
        return *super().markers, _END

    def lay_out(self, width: int, height: int) -> Layout:
        text = f"\n\n{self.placeholder}{self.image_token}{_END}\n\n"
        return Layout(text, ((self.side_tokens, self.side_tokens),))

    def cut(self, image: "Image") -> "list[Image]":
        return [image.resize((self.side_pixels, self.side_pixels), self.resample)]


def read_processor(checkpoint: Checkpoint, max_tokens: int) -> ImageProcessor:
    return Gemma3Processor(
        placeholder="<start_of_image>",
        image_token="<image_soft_token>",
        **pixel_settings(read_preprocessor(checkpoint), 2),
        side_pixels=siglip_config(checkpoint).size("image_size"),
        side_tokens=_side_tokens(checkpoint),
    )


def record_tower(checkpoint: Checkpoint) -> Tower:
    config = siglip_config(checkpoint)
    prefixes = tuple(outer + module for outer in ("", "model.") for module in _MODULES)
    vision = VisionEncoder(checkpoint, config, config.size("num_attention_heads"), prefixes)
    positions = vision.siglip()
    gain = vision.weight("mm_soft_emb_norm.weight", vision.width)
    gain = gain.derived("+1", gain.shape, lambda stored: stored.astype(np.float32) + 1)
    text_width = checkpoint.config.text_half().size("hidden_size", 2304)
    weight = vision.weight("mm_input_projection_weight", vision.width, text_width).transposed()
    vision.projector.linear(
        vision.projector.record(Given(Value(vision.width))),
        Matrix((weight,), quantizable=False),
        norm=Norm(gain, config.number("layer_norm_eps", 1e-6)),
    )
    merged = math.isqrt(positions.shape[0]) // _side_tokens(checkpoint)
    return vision.finish(positions, merged, averages=True)


def _side_tokens(checkpoint: Checkpoint) -> int:
    return math.isqrt(checkpoint.config.size("mm_tokens_per_image", 256))
