"""SmolVLM's vision half: SigLIP over square tiles of an image, and over the whole of it."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ropeway.compute.program import Given, Matrix, Value
from ropeway.compute.tower import Tower
from ropeway.models.checkpoint.config import Config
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

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_MAX_EDGE_PIXELS = 4096


@dataclass(frozen=True, kw_only=True)
class Idefics3Processor(ImageProcessor):
    """Every image is scaled, up or down, until its longer side is `edge_pixels`."""

    edge_pixels: int
    tile_pixels: int
    tile_side_tokens: int
    max_tiles: int
    """An image that would have more is scaled less. With 0 it is squeezed into one."""

    @property
    def markers(self) -> tuple[str, ...]:
        side = math.ceil(self.edge_pixels / self.tile_pixels)
        places = (_place(row, column) for row in range(side) for column in range(side))
        return *super().markers, _AROUND, _WHOLE, *places

    def lay_out(self, width: int, height: int) -> Layout:
        _, (columns, rows) = self._plan(width, height)
        text, count = f"{_AROUND}{_WHOLE}{self.image_token}{_AROUND}", 1
        if rows * columns > 1:
            lines = [
                "".join(
                    _AROUND + _place(row, column) + self.image_token for column in range(columns)
                )
                for row in range(rows)
            ]
            text, count = "\n".join([*lines, "", text]), rows * columns + 1
        return Layout(text, ((self.tile_side_tokens,) * 2,) * count)

    def cut(self, image: "Image") -> "list[Image]":
        scaled, (columns, rows) = self._plan(*image.size)
        size = self.tile_pixels
        image = image.resize(scaled, self.resample)  # In two steps, as the model was trained.
        image = image.resize((columns * size, rows * size), self.resample)
        if rows * columns == 1:
            return [image]
        corners = ((column * size, row * size) for row in range(rows) for column in range(columns))
        tiles = [image.crop((x, y, x + size, y + size)) for x, y in corners]
        return [*tiles, image.resize((size, size), self.resample)]

    def _plan(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The scaled size, and the columns and rows of tiles that it is then stretched to fill."""
        edge, size = self.edge_pixels, self.tile_pixels
        while True:
            short = _short_side(edge, width, height)
            short = max(1, short + short % 2)
            scaled = (edge, short) if width >= height else (short, edge)
            long_count = math.ceil(max(scaled) / size)
            short_count = max(1, math.ceil(_short_side(long_count * size, *scaled) / size))
            counts = (
                (long_count, short_count) if scaled[0] >= scaled[1] else (short_count, long_count)
            )
            if self.max_tiles > long_count * short_count or long_count == 1:
                return scaled, counts
            if edge <= size or not self.max_tiles:
                return scaled, (1, 1)
            edge = (math.ceil(edge / size) - 1) * size


def read_processor(checkpoint: Checkpoint, max_tokens: int) -> ImageProcessor:
    config, settings = _config(checkpoint), read_preprocessor(checkpoint)
    size = config.size("image_size")
    settings.section("max_image_size").refuse_unless_neutral({"longest_edge": size})
    side = size // config.size("patch_size") // checkpoint.config.size("scale_factor", 2)
    splits = settings.flag("do_image_splitting", True)
    return Idefics3Processor(
        placeholder="<image>",
        image_token="<image>",
        **pixel_settings(settings, 1),
        edge_pixels=min(settings.section("size").size("longest_edge", 4 * size), _MAX_EDGE_PIXELS),
        tile_pixels=size,
        tile_side_tokens=side,
        max_tiles=max(1, max_tokens // side**2) if splits else 0,
    )


def record_tower(checkpoint: Checkpoint) -> Tower:
    config, merged = _config(checkpoint), checkpoint.config.size("scale_factor", 2)
    heads = config.size("num_attention_heads")
    vision = VisionEncoder(checkpoint, config, heads, ("model.vision_model.", "model.connector."))
    positions = vision.siglip()
    squares = vision.projector.record(Given(Value(merged**2 * vision.width)))
    shape = checkpoint.config.text_half().size("hidden_size", 4096), squares.width
    weight = vision.weight("modality_projection.proj.weight", *shape)
    vision.projector.linear(squares, Matrix((weight,), quantizable=False))
    return vision.finish(positions, merged, averages=False)


def _config(checkpoint: Checkpoint) -> Config:
    return siglip_config(checkpoint, hidden_size=1152, num_attention_heads=16, patch_size=32)


def _short_side(long_side: int, width: int, height: int) -> int:
    """It rounds just as transformers does, since a pixel more may be a row of tiles more."""
    ratio = width / height
    return int(long_side / ratio if width >= height else long_side * ratio)


def _place(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"
