"""What each family says of images: how to size them, cut them up and write them into a prompt."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ropeway.compute.tower import Normalization
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint

if TYPE_CHECKING:
    from PIL.Image import Image


class Layout(NamedTuple):
    """An image as a prompt holds it."""

    text: str
    """What replaces the template's placeholder. It has one image token for each tile."""
    grids: tuple[tuple[int, int], ...]
    """Each tile's rows and columns of tokens."""


@dataclass(frozen=True, kw_only=True)
class ImageProcessor(ABC):
    """One model's rules for images. Its fields are plain, as they are pickled and go in digests."""

    has_grid_positions: ClassVar[bool] = False
    is_bidirectional: ClassVar[bool] = False
    """See `Insert`, for both."""

    placeholder: str
    """The token that the chat template writes for an image."""
    image_token: str
    resample: int
    """Pillow's number for the filter."""
    normalization: Normalization

    @cached_property
    def digest(self) -> bytes:
        """Of all but the weights that decides what an image's file becomes."""
        import PIL

        return sha256(f"{self} {PIL.__version__}".encode()).digest()

    @property
    def markers(self) -> tuple[str, ...]:
        """The control tokens that a layout's text may have."""
        return self.placeholder, self.image_token

    @abstractmethod
    def lay_out(self, width: int, height: int) -> Layout:
        """Raises `ValueError` for a shape that the model can't take. It completes "The image"."""

    @abstractmethod
    def cut(self, image: "Image") -> "list[Image]":
        """The layout's tiles."""


def read_preprocessor(checkpoint: Checkpoint) -> Config:
    """The image processor's settings, from either file that transformers keeps them in."""
    joint, own = (checkpoint.path / f"{x}processor_config.json" for x in ("", "pre"))
    if joint.exists() and "image_processor" in (config := Config.read(joint)):
        config = config.section("image_processor")
    else:
        config = Config.read(own) if own.exists() else Config(own, {})
    config.refuse_unless_neutral({"do_resize": True, "do_pan_and_scan": False})
    return config


def pixel_settings(config: Config, default_resample: int) -> dict[str, Any]:
    """A processor's `resample` and `normalization`."""
    if (resample := config.size("resample", default_resample, minimum=0)) > 5:
        raise config.refusal("resample", "must be the number of one of Pillow's filters")
    scale = config.positive("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1
    means, deviations = [0.0] * 3, [1.0] * 3
    if config.flag("do_normalize", True):
        config = config.with_defaults({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
        means, deviations = config.numbers("image_mean", 3), config.numbers("image_std", 3)
    return {"resample": resample, "normalization": Normalization(scale, means, deviations)}
