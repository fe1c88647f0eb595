"""A vision tower, which turns a tile of pixels into embeddings for a language model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.program import Program, Weight

Pixels = NDArray[np.uint8]
"""[row, column, red green blue]"""


class Normalization(NamedTuple):
    """A pixel's bytes reach a tower as `(byte * scale - mean) / deviation`, by channel."""

    scale: float
    means: list[float]
    deviations: list[float]

    def levels(self) -> NDArray[np.float32]:
        """[channel, byte]"""
        means, deviations = np.array([self.means, self.deviations], np.float32)[:, :, None]
        return np.asarray(((np.arange(256) * self.scale).astype(np.float32) - means) / deviations)


@dataclass(frozen=True, kw_only=True)
class Tower:
    """A transformer over a tile's patches, and a projector for each square of them."""

    encoder: Program
    """It is given each patch's values, as `Pixels` orders them, and its position's embedding."""
    projector: Program
    """It is given a square's outputs one after another, or their mean."""
    position_table: Weight
    """A square grid's rows, interpolated for a tile of another shape."""
    patch_pixels: int
    """A patch's side."""
    merged_patches: int
    """A square's side."""
    averages: bool


class Job(Protocol):
    """Work that is spread over many ticks. How the work is cut changes no bit of the result."""

    def advance(self, deadline_s: float) -> NDArray[np.float32] | None:
        """Works until about this `time.perf_counter()`. Returns its rows once it has ended."""


TileEncoder = Callable[[Pixels], Job]
"""Its jobs give a row for each of the tile's tokens."""
