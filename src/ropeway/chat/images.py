"""Carries a chat's images through the text of its messages.

Dialects and fitting join and rewrap contents, which are strings. So an image is a part of that
string: its source and its field, between two copies of a secret that no client can spell. The
source is taken out before any template runs, and the two copies stay to mark the place.
"""

import binascii
import json
import os
import secrets
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ropeway.core.errors import refusal

MAX_IMAGES = 100

_EDGE = f"{secrets.randbits(128):039}"  # No filter alters digits.
_PART_TYPES = ("image", "image_url", "input_image")


class ImageMarkup(Protocol):
    """The tokens with which a model's prompts show images."""

    @property
    def placeholder(self) -> str:
        """The one that its template writes for each image."""

    @property
    def markers(self) -> Sequence[str]:
        """Those of the text that replaces it."""


class ImageSource(NamedTuple):
    """An image as its client gave it."""

    field: str
    text: str | None

    def read(self) -> bytes:
        """The file, from base64 or a data URL. Raises `InvalidRequestError`."""
        text = self.text
        if text and text[:5].lower() == "data:":
            text = text.partition(",")[2]
        elif not text or "." in text or ":" in text:
            raise refusal(
                self.field,
                "must hold the image itself, in base64 or as a data URL: Ropeway fetches no URL "
                "or file id, and opens no path",
            )
        try:
            return b64decode("".join(text.split()) + "==")  # Some clients wrap it, or don't pad.
        except (binascii.Error, ValueError):
            raise refusal(self.field, "is not valid base64") from None


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PART_TYPES


def image_part_text(part: Mapping[str, Any], field: str) -> str:
    return image_text(source_of(part), field)


def source_of(part: Mapping[str, Any]) -> object:
    """For a part in OpenAI's, Anthropic's or transformers' form."""
    source = next(filter(None, map(part.get, ("image_url", "source", "image", "url"))), None)
    return (source.get("data") or source.get("url")) if isinstance(source, Mapping) else source


def image_text(source: object, field: str) -> str:
    """Only the library's caller can give a path, bytes or an image of Pillow's: JSON has none."""
    if isinstance(source, os.PathLike):
        path = Path(source)
        try:
            source = path.read_bytes()
        except OSError as error:
            raise refusal(field, f"cannot be read from {path}: {error.strerror}") from None
    elif hasattr(source, "getexif"):
        source = _as_png(source)
    if isinstance(source, bytes | bytearray | memoryview):
        source = b64encode(source).decode()
    return _EDGE + json.dumps([field, source if isinstance(source, str) else None]) + _EDGE


def has_images(text: str) -> bool:
    return _EDGE in text


def joined_parts(texts: Iterable[str], separator: str = "\n") -> str:
    """The separator goes between texts alone. What goes around an image is up to the template."""
    pieces: list[str] = []
    for text in texts:
        if pieces and not (pieces[-1].endswith(_EDGE) or text.startswith(_EDGE)):
            pieces.append(separator)
        pieces.append(text)
    return "".join(pieces)


def take_images(
    messages: Sequence[dict[str, Any]],
) -> tuple[list[dict[str, Any]], list[ImageSource]]:
    """The messages with only their images' places, and the images in order."""
    kept: list[dict[str, Any]] = []
    sources: list[ImageSource] = []
    for message in messages:
        pieces = message["content"].split(_EDGE)
        found = [ImageSource(*json.loads(piece)) for piece in pieces[1::2] if piece]
        if found and message["role"] in ("system", "developer"):
            raise refusal(found[0].field, "is an image, which a system message can't have")
        if len(sources := sources + found) > MAX_IMAGES:
            raise refusal(sources[MAX_IMAGES].field, f"is past the limit of {MAX_IMAGES} images")
        kept.append({**message, "content": (2 * _EDGE).join(pieces[::2])} if found else message)
    return kept, sources


def refuse_images(text: str, problem: str) -> None:
    for piece in filter(None, text.split(_EDGE, 2)[1:2]):
        raise refusal(json.loads(piece)[0], f"is an image, but {problem}")


def as_parts(content: str) -> list[dict[str, str]]:
    """A content that `take_images` left, in the form that templates for images take."""
    first, *others = content.split(2 * _EDGE)
    parts = [{"type": "text", "text": first}] if first or not others else []
    for text in others:
        parts += (
            [{"type": "image"}, {"type": "text", "text": text}] if text else [{"type": "image"}]
        )
    return parts


def _as_png(image: Any) -> bytes:
    exif, file = image.getexif(), BytesIO()
    if image.mode not in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"):
        image = image.convert("RGBA")
    image.save(file, "PNG", compress_level=1, exif=exif)
    return file.getvalue()
