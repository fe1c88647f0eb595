"""Checks a chat's images, and makes room for them among its tokens."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha256

from ropeway.chat.images import ImageSource
from ropeway.core.errors import refusal
from ropeway.core.image import PromptImage
from ropeway.models.vision.processor import ImageProcessor

MAX_PIXELS_IN_ALL = 400_000_000
_REMEMBERED_SIZES = 4096


class ImageReader:
    """Reads images for one model. Safe across threads, and too slow for an event loop."""

    def __init__(self, processor: ImageProcessor, image_token_id: int) -> None:
        self._processor = processor
        self._token_id = image_token_id
        self._sizes = OrderedDict[tuple[str | None, bytes], tuple[int, int]]()
        """Of sound files, since each turn of a chat sends them all again. By salt, as pages are."""
        self._lock = threading.Lock()

    def read(
        self, sources: Sequence[ImageSource], salt: str | None
    ) -> tuple[tuple[PromptImage, ...], list[str]]:
        """The images, and the text that stands for each. Raises `InvalidRequestError`."""
        if not sources:
            return (), []
        from ropeway.models.vision.decoding import count_pixels

        files, pixel_count = [], 0
        for source in sources:
            files.append(source.read())
            if (
                pixel_count := pixel_count + count_pixels(files[-1], source.field)
            ) > MAX_PIXELS_IN_ALL:
                limit = f"{MAX_PIXELS_IN_ALL // 10**6} million pixels"
                raise refusal(source.field, f"takes the request's images past {limit}")
        images, texts = [], []
        for source, file in zip(sources, files, strict=True):
            digest = sha256(self._processor.digest + file).digest()
            size = self._upright_size(file, source.field, (salt, digest))
            try:
                layout = self._processor.lay_out(*size)
            except ValueError as problem:
                raise refusal(source.field, str(problem)) from None
            images.append(PromptImage(file, digest, layout.grids))
            texts.append(layout.text)
        return tuple(images), texts

    def widen(self, token_ids: Sequence[int], images: Sequence[PromptImage]) -> list[int]:
        """Makes each tile's one token as many as the tile has."""
        counts = [rows * columns for image in images for rows, columns in image.grids]
        if token_ids.count(self._token_id) != len(counts):
            raise refusal("messages", "has images that the model's chat template misplaces")
        widened, left = [], iter(counts)
        for token_id in token_ids:
            widened += [token_id] * (next(left) if token_id == self._token_id else 1)
        return widened

    def _upright_size(
        self, file: bytes, field: str, key: tuple[str | None, bytes]
    ) -> tuple[int, int]:
        from ropeway.models.vision.decoding import DECODING, decode

        if (size := self._sizes.get(key)) is None:
            with DECODING:
                size = decode(file, field).size
        with self._lock:
            self._sizes[key] = size
            self._sizes.move_to_end(key)
            if len(self._sizes) > _REMEMBERED_SIZES:
                self._sizes.popitem(last=False)
        return size
