"""Image files to the pixels that a person sees. Importing this imports Pillow."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ropeway.core.errors import refusal

MAX_PIXELS = 64_000_000  # Below the count at which Pillow warns.
MAX_SIDE_PIXELS = 32_768  # Resizing takes memory in proportion.

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

DECODING = threading.BoundedSemaphore(2)
"""Held while an image is at its full size, which a file of a few bytes can make 256 MB."""


def count_pixels(file: bytes, field: str) -> int:
    """Reads only the header. Raises `InvalidRequestError`, as `decode` does."""
    with _opened(file, field) as image:
        width, height = image.size
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE_PIXELS:
        raise _too_large(field, f"{width} x {height} pixels")
    return width * height


def decode(file: bytes, field: str) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. Of an animation, the first frame."""
    with _opened(file, field) as opened:
        opened.load()
        # `exif_transpose` writes the tags anew, and so fails on any that a camera gave an odd type.
        turn = _TURNS.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
        image = opened if turn is None else opened.transpose(turn)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
            grey = np.asarray(image)
            clear = grey == image.info.get("transparency", -1)
            image = Image.fromarray(np.where(clear, 255, grey >> 8).astype(np.uint8))
        if not image.has_transparency_data:
            return image.convert("RGB")
        image = image.convert("RGBA")
        ground = Image.new("RGB", image.size, "white")
        ground.paste(image, mask=image)
        return ground


@contextmanager
def _opened(file: bytes, field: str) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(file), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise refusal(field, "is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise _too_large(field, "too many pixels") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise errors of many types.
        raise refusal(field, f"is a damaged image: {str(error).rstrip('.')}") from None


def _too_large(field: str, size: str) -> Exception:
    limits = f"{MAX_PIXELS // 10**6} million, with no side over {MAX_SIDE_PIXELS}"
    return refusal(field, f"has {size}, and the most is {limits}")
