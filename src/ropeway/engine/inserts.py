"""The runs of a request's tokens that an encoder must embed before they can be computed."""

from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ropeway.compute.batch import Insert
from ropeway.core.errors import refusal
from ropeway.core.image import PromptImage
from ropeway.models.language_model import LanguageModel

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ropeway.compute.tower import Job, Pixels

# Prefill waits until it can take this many tokens at once, since short chunks are slow.
_LOOKAHEAD_TOKENS = 256


@dataclass(eq=False, slots=True)
class Tile:
    """One run of image tokens."""

    image: PromptImage
    index: int
    start: int
    end: int
    grid_width: int
    """See `Insert`."""
    lag_after: int
    embeddings: "NDArray[np.float32] | None" = None

    @property
    def key(self) -> bytes:
        return self.image.digest + self.index.to_bytes(4)


class Inserts:
    """One choice's tiles, and how far their encoding has got."""

    def __init__(
        self,
        token_ids: Sequence[int],
        images: Sequence[PromptImage],
        model: LanguageModel,
        *,
        is_scored: bool = False,
    ) -> None:
        """Raises `InvalidRequestError` if the ids do not have the images' tokens."""
        processor, token_id = model.require_images()
        mismatch = refusal("prompt_token_ids", "does not have the tokens of the request's images")
        self._is_bidirectional = processor.is_bidirectional
        self.tiles: list[Tile] = []
        end = lag = 0
        for image in images:
            for index, (rows, columns) in enumerate(image.grids):
                try:
                    start = token_ids.index(token_id, end)
                except ValueError:
                    raise mismatch from None
                end, width = start + rows * columns, columns * processor.has_grid_positions
                if token_ids[start:end].count(token_id) != rows * columns:
                    raise mismatch
                lag += rows * columns - max(rows, columns) if width else 0
                self.tiles.append(Tile(image, index, start, end, width, lag))
        if token_id in token_ids[end:]:
            raise mismatch
        # A job gives no logits, so a span whose tokens need them takes a tick of its own.
        self._has_spans = self._is_bidirectional and not is_scored and end < len(token_ids)
        self._ends = [tile.end for tile in self.tiles]
        self.pixels: tuple[PromptImage, Future[list[Pixels]]] | None = None
        """The tiles of the image that is being encoded."""
        self.encoding: tuple[Tile, Job] | None = None
        self.prefill: tuple[int, Job] | None = None
        """Of a span, from this position."""

    @property
    def is_waiting(self) -> bool:
        """Whether another thread is still making the encoder's input."""
        return self.pixels is not None and not self.pixels[1].done()

    @property
    def end(self) -> int:
        return self._ends[-1]

    def needs_encoder(self, position: int) -> bool:
        """Whether the tokens from `position` wait for the encoder, in place of a batch."""
        return bool(self.next_to_encode(position) or self.span_end(position))

    def span_end(self, position: int) -> int | None:
        """The end of the bidirectional tile at `position`, if the encoder is to compute it."""
        tiles = self._overlapping(position, position + 1) if self._has_spans else []
        return tiles[0].end if tiles else None

    def next_to_encode(self, position: int) -> Tile | None:
        """The tile to encode before computing from `position`, if any."""
        tiles = self._overlapping(position, position + _LOOKAHEAD_TOKENS)
        return next((tile for tile in tiles if tile.embeddings is None), None)

    def ready_count(self, position: int, wanted: int) -> int:
        """How many of `wanted` tokens from `position` may go in a batch."""
        tiles = self._overlapping(position, position + wanted)
        barred = (tile for tile in tiles if self._has_spans or tile.embeddings is None)
        return next((tile.start - position for tile in barred), wanted)

    def whole_count(self, position: int, token_count: int) -> int:
        """Moves a chunk's end out of a bidirectional tile: back, unless nothing would be left."""
        end = position + token_count
        for tile in self._overlapping(end, end) if self._is_bidirectional else ():
            return tile.start - position if tile.start > position else tile.end - position
        return token_count

    def of_segment(self, start: int, end: int) -> tuple[list[Insert], int]:
        """A segment's `inserts` and `rotary_lag`."""
        inserts = [
            Insert(tile.start, tile.embeddings, tile.grid_width, self._is_bidirectional)
            for tile in self._overlapping(start, end)
            if tile.embeddings is not None
        ]
        done_count = bisect_right(self._ends, start)
        return inserts, self.tiles[done_count - 1].lag_after if done_count else 0

    def contents(self, start: int, end: int) -> bytes:
        """What these positions hold beyond their token ids."""
        return b"".join(tile.key + tile.start.to_bytes(4) for tile in self._overlapping(start, end))

    def release(self) -> None:
        """Gives up all memory, as a request that is not running must. An encoder may still be at
        work on it, and keeps what it needs."""
        if pixels := self.pixels:
            pixels[1].cancel()
        self.pixels = self.encoding = self.prefill = None
        for tile in self.tiles:
            tile.embeddings = None

    def _overlapping(self, start: int, end: int) -> list[Tile]:
        return [tile for tile in self.tiles[bisect_right(self._ends, start) :] if tile.start < end]
