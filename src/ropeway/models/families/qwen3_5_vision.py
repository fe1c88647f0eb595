"""Qwen3.5's vision half: a transformer with rotary positions, over an image in its own shape."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ropeway.compute import elementary
from ropeway.compute.program import Angles, Given, Value
from ropeway.compute.tower import Tower
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.vision import VisionEncoder
from ropeway.models.vision.processor import (
    ImageProcessor,
    Layout,
    pixel_settings,
    read_preprocessor,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_ASPECT_RATIO = 200
_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(ImageProcessor):
    """An image is one tile, and is scaled only if its area is out of bounds."""

    has_grid_positions = True

    token_pixels: int
    """The side of a token's square."""
    min_pixels: int
    max_pixels: int

    def lay_out(self, width: int, height: int) -> Layout:
        if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(f"has one side over {_MAX_ASPECT_RATIO} times as long as the other")
        size, sides = self.token_pixels, (height, width)
        rows, columns = (round(side / size) for side in sides)
        if rows * columns * size**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(side / shrink / size)) for side in sides)
        elif rows * columns * size**2 < self.min_pixels:
            stretch = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * stretch / size) for side in sides)
        return Layout(self.image_token, ((rows, columns),))

    def cut(self, image: "Image") -> "list[Image]":
        ((rows, columns),) = self.lay_out(*image.size).grids
        return [
            image.resize((columns * self.token_pixels, rows * self.token_pixels), self.resample)
        ]


def read_processor(checkpoint: Checkpoint, max_tokens: int) -> ImageProcessor:
    config, settings = _config(checkpoint), read_preprocessor(checkpoint)
    size, bounds = (
        config.size("patch_size") * config.size("spatial_merge_size"),
        settings.section("size"),
    )
    most = min(
        settings.size("max_pixels", bounds.size("longest_edge", 1 << 24)), max_tokens * size**2
    )
    return QwenProcessor(
        placeholder="<|image_pad|>",
        image_token="<|image_pad|>",
        **pixel_settings(settings, 3),
        token_pixels=size,
        min_pixels=min(settings.size("min_pixels", bounds.size("shortest_edge", 1 << 16)), most),
        max_pixels=most,
    )


def record_tower(checkpoint: Checkpoint) -> Tower:
    config = _config(checkpoint)
    config.refuse_unless_neutral({"deepstack_visual_indexes": []})
    vision = VisionEncoder(
        checkpoint, config, config.size("num_heads"), ("model.visual.", "visual.")
    )
    width = vision.width
    vision.embed("patch_embed.proj", config.size("temporal_patch_size"))
    angles = vision.encoder.record(_angles(config, width // vision.head_count))
    for index in range(config.size("depth")):
        block = f"blocks.{index}"
        qkv = vision.matrix(width, 3 * width, f"{block}.attn.qkv")
        vision.attention(f"{block}.norm1", qkv, f"{block}.attn.proj", angles)
        vision.mlp(f"{block}.norm2", f"{block}.mlp.linear_fc1", f"{block}.mlp.linear_fc2")
    vision.encoder.normalize(vision.hidden, vision.norm("merger.norm"))

    merged, projector = config.size("spatial_merge_size"), vision.projector
    squares = projector.record(Given(Value(merged**2 * width)))
    mixing = vision.matrix(squares.width, squares.width, "merger.linear_fc1")
    output = vision.matrix(squares.width, config.size("out_hidden_size"), "merger.linear_fc2")
    projector.linear(projector.linear(squares, mixing, activation="gelu"), output)
    positions = vision.weight("pos_embed.weight", config.size("num_position_embeddings"), width)
    return vision.finish(positions, merged, averages=False)


def _config(checkpoint: Checkpoint) -> Config:
    return checkpoint.config.section("vision_config").with_defaults(_DEFAULTS)


def _angles(config: Config, head_dim: int) -> Angles:
    """Half of a head turns with the patch's row, and half with its column."""
    theta, count = config.section("rope_parameters").positive("rope_theta", 10_000), head_dim // 4
    frequencies = elementary.power(theta, -np.arange(count) / count).astype(np.float32)
    return Angles(Value(4 * count), np.tile(frequencies, 2), 1, axes=(1,) * count + (2,) * count)
