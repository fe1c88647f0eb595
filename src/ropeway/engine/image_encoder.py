"""Turns running requests' images into embeddings, a share of each tick at a time."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.step_executor import StepExecutor
from ropeway.core.image import PromptImage
from ropeway.engine.inserts import Inserts, Tile
from ropeway.engine.request_state import RequestState
from ropeway.models.language_model import LanguageModel
from ropeway.models.vision.processor import ImageProcessor

if TYPE_CHECKING:
    from ropeway.compute.tower import Pixels

CACHE_BYTES = 128 << 20


class ImageEncoder:
    """The tower's driver, with a cache of its latest results. It runs on the thread of ticks.

    An image seldom ends where a page does, so a second question about it needs its last embeddings
    even though the prefix cache has the rest.
    """

    def __init__(
        self, executor: StepExecutor[LanguageModel], wake: Callable[[], None], *, shares: bool
    ) -> None:
        """Unless it `shares`, only the choices of one request find each other's embeddings."""
        self._executor, self._wake, self._shares = executor, wake, shares
        self._decoder = ThreadPoolExecutor(2, "ropeway-images")
        self._cache = OrderedDict[tuple[str | None, bytes], NDArray[np.float32]]()
        self._cached_bytes = 0

    def advance(self, req: RequestState, duration_s: float) -> int | None:
        """Works for about this long on what the request's next tokens need.

        If that has computed a span of them, returns the position after it.
        """
        assert req.work.inserts
        deadline_s, inserts = time.perf_counter() + duration_s, req.work.inserts
        owner = req.work.request.cache_salt if self._shares else req.work.request_id
        while req.is_running and (tile := inserts.next_to_encode(req.computed)):
            if (embeddings := self._cache.get((owner, tile.key))) is None:
                if (embeddings := self._encode(inserts, tile, deadline_s)) is None:
                    return None
                self._keep((owner, tile.key), embeddings)
            self._cache.move_to_end((owner, tile.key))
            tile.embeddings, inserts.encoding = embeddings, None
            if tile.index == len(tile.image.grids) - 1:
                inserts.pixels = None
        start, prefill = req.computed, inserts.prefill
        if not (req.is_running and (end := inserts.span_end(start))):
            return None
        if not (prefill and prefill[0] == start):  # The cache may have moved it on.
            job = self._executor.prefill_in_pieces(req.next_segment(end - start))
            inserts.prefill = prefill = start, job
        if prefill[1].advance(deadline_s) is None:
            return None
        inserts.prefill = None
        return end

    def close(self) -> None:
        self._decoder.shutdown(wait=False, cancel_futures=True)
        self._cache.clear()

    def _encode(
        self, inserts: Inserts, tile: Tile, deadline_s: float
    ) -> NDArray[np.float32] | None:
        encoding, pixels = inserts.encoding, inserts.pixels  # An abort may clear both meanwhile.
        if not (pixels and pixels[0] is tile.image):
            processor, _ = self._executor.model.require_images()
            inserts.pixels = (
                tile.image,
                (future := self._decoder.submit(_cut, processor, tile.image)),
            )
            future.add_done_callback(lambda done: done.cancelled() or self._wake())
            return None
        if not (encoding and encoding[0] is tile):
            if not pixels[1].done():
                return None
            assert self._executor.tower
            inserts.encoding = encoding = tile, self._executor.tower(pixels[1].result()[tile.index])
        return encoding[1].advance(deadline_s)

    def _keep(self, key: tuple[str | None, bytes], embeddings: NDArray[np.float32]) -> None:
        self._cached_bytes += embeddings.nbytes
        while self._cache and self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        self._cache[key] = embeddings


def encode_at_once(executor: StepExecutor[LanguageModel], inserts: Inserts, position: int) -> None:
    """Gives embeddings to the tiles from `position` on, for a caller that runs nothing else."""
    assert executor.tower
    processor, _ = executor.model.require_images()
    wanted = (tile for tile in inserts.tiles if tile.end > position and tile.embeddings is None)
    for image, tiles in groupby(wanted, attrgetter("image")):
        pixels = _cut(processor, image)
        for tile in tiles:
            job = executor.tower(pixels[tile.index])
            while tile.embeddings is None:
                tile.embeddings = job.advance(math.inf)


def _cut(processor: ImageProcessor, image: PromptImage) -> "list[Pixels]":
    from ropeway.models.vision.decoding import DECODING, decode

    with DECODING:
        return [np.asarray(tile) for tile in processor.cut(decode(image.file, "image"))]
