"""Writes all that the kernels need to know of a pass into one array of words, for one copy.

It has a record for each row, for each tile of attention and for each target, and then a heap of
page tables, masks and edits, which the records point into.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.batch import NO_TOKEN, SAMPLE, Sampling, Segment, StepResult
from ropeway.core.request import MAX_TOP_LOGPROBS

PAGE_TOKENS = 16
SPLIT_KEYS = 256
TILE_QUERIES = 64
MAX_ROWS, MAX_TARGETS, MAX_PARTIALS = 4096, 256, 4096
REPLAYED_ROW_COUNTS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, MAX_TARGETS)

ROW_WORDS = TILE_WORDS = 4
TARGET = np.dtype("i4, i4, i4, i4, f4, f4, f4, i4, i4, i4, u8")  # Named in kernels/records.py.
OUTCOME_WORDS = 2 + 2 * MAX_TOP_LOGPROBS

_Record = tuple[Any, ...]

_NEGLIGIBLE_WEIGHT = 1e-12  # As on the CPU.
_NOWHERE = -1
_PADDING_ROW, _PADDING_TILE = (0, 0, _NOWHERE, 0), (0, 0, 0, 0)
_PADDING_TARGET = (0, NO_TOKEN, -1, 0, 0.0, 1.0, 0.0, _NOWHERE, 0, 0, 0)


class Shape(NamedTuple):
    """All that decides which kernels a pass starts, and where their records lie."""

    row_count: int
    tile_count: int
    target_count: int
    is_replayed: bool = False
    """Each row is then a tile and a target, and the counts are padded to those of a graph."""

    @property
    def section_ends(self) -> tuple[int, int, int]:
        rows_end = self.row_count * ROW_WORDS
        tiles_end = rows_end + self.tile_count * TILE_WORDS
        return rows_end, tiles_end, tiles_end + self.target_count * TARGET.itemsize // 4


@dataclass(frozen=True)
class Layout:
    vocab_size: int
    heads_per_kv_head: int
    max_table_words: int

    @property
    def max_words(self) -> int:
        return self._max_heap_words + self._largest_shape.section_ends[-1]

    def passes(self, segments: Sequence[Segment]) -> Iterator[list[Segment]]:
        """Cuts a batch into what the buffers hold. That changes no result."""
        pieces: list[Segment] = []
        rows = targets = words = 0
        for segment in segments:
            for piece in self._pieces(segment):
                needed_words = self._heap_words(piece)
                rows, targets = rows + len(piece.token_ids), targets + len(piece.targets)
                words += needed_words
                if rows > MAX_ROWS or targets > MAX_TARGETS or words > self._max_heap_words:
                    yield pieces
                    pieces = []
                    rows, targets, words = len(piece.token_ids), len(piece.targets), needed_words
                pieces.append(piece)
        if pieces:
            yield pieces

    def write(self, segments: Sequence[Segment]) -> tuple[Shape, NDArray[np.int32]]:
        shape = self._shape_of(segments)
        heap = _Heap(shape.section_ends[-1])
        rows: list[_Record] = []
        tiles: list[_Record] = []
        targets: list[_Record] = []
        partial_count = 0
        for segment in segments:
            table, first_row = heap.add(np.array(segment.page_ids, np.int32)), len(rows)
            for position, token_id in enumerate(segment.token_ids, segment.start_position):
                if shape.is_replayed:
                    tiles.append((len(rows), 0, self.heads_per_kv_head, partial_count))
                    partial_count += position // SPLIT_KEYS + 1
                rows.append((token_id, position, table, segment.is_long))
            if not shape.is_replayed:
                query_count = len(segment.token_ids) * self.heads_per_kv_head
                firsts = reversed(range(0, query_count, TILE_QUERIES))  # The longest start first.
                tiles += [(first_row, first, query_count, 0) for first in firsts]
            for index, row in enumerate(range(len(rows) - len(segment.targets), len(rows))):
                targets.append(self._target(segment, index, row, rows[row][1], heap))
        return shape, np.concatenate([_records(shape, rows, tiles, targets), *heap.parts])

    @property
    def _largest_shape(self) -> Shape:
        return Shape(MAX_ROWS, MAX_ROWS * -(-self.heads_per_kv_head // TILE_QUERIES), MAX_TARGETS)

    @property
    def _max_heap_words(self) -> int:
        """Room for any one target, and for many ordinary ones."""
        return (1 << 22) + self.max_table_words + 5 * self.vocab_size

    def _heap_words(self, segment: Segment) -> int:
        sampling = segment.sampling
        edit_count = len(segment.history) + len(sampling.logit_bias) + len(sampling.suppressed_ids)
        each = 4 * min(edit_count, self.vocab_size) + bool(segment.masks) * self._mask_words
        return len(segment.page_ids) + each * segment.targets.count(SAMPLE)

    @property
    def _mask_words(self) -> int:
        return -(-self.vocab_size // 32)

    def _pieces(self, segment: Segment) -> Iterator[Segment]:
        count, target_count = len(segment.token_ids), len(segment.targets)
        fits = count <= MAX_ROWS and target_count <= MAX_TARGETS
        if fits and self._heap_words(segment) <= self._max_heap_words:
            yield segment
            return
        half = count // 2
        early = max(0, target_count - (count - half))
        for start, tokens, targets in [
            (0, slice(half), slice(early)),
            (half, slice(half, None), slice(early, None)),
        ]:
            piece = segment._replace(
                token_ids=segment.token_ids[tokens],
                start_position=segment.start_position + start,
                targets=segment.targets[targets],
                masks=segment.masks[targets],
            )
            yield from self._pieces(piece)

    def _shape_of(self, segments: Sequence[Segment]) -> Shape:
        row_count = sum(len(segment.token_ids) for segment in segments)
        target_count = sum(len(segment.targets) for segment in segments)
        partial_count = sum(
            len(s.token_ids) * ((s.start_position + len(s.token_ids) - 1) // SPLIT_KEYS + 1)
            for s in segments
        )
        if row_count == target_count and partial_count <= MAX_PARTIALS:
            padded = next(count for count in REPLAYED_ROW_COUNTS if count >= row_count)
            return Shape(padded, padded, padded, is_replayed=True)
        query_counts = (len(segment.token_ids) * self.heads_per_kv_head for segment in segments)
        return Shape(row_count, sum(-(-n // TILE_QUERIES) for n in query_counts), target_count)

    def _target(
        self, segment: Segment, index: int, row: int, position: int, heap: "_Heap"
    ) -> _Record:
        sampling, target = segment.sampling, segment.targets[index]
        top_count = sampling.top_logprob_count
        if target != SAMPLE:
            return row, target, top_count or 0, *_PADDING_TARGET[3:]
        mask_start, edits_start, edit_count = _NOWHERE, 0, 0
        if segment.masks and (mask := segment.masks[index]) is not None:
            words = mask[: self._mask_words]
            mask_start = heap.add(np.pad(words, (0, self._mask_words - len(words))))
        if edits := _edits(sampling, segment.history, position):
            numbers = np.array(list(edits.values()), np.float32).T.ravel().view(np.int32)
            edits_start, edit_count = heap.add(np.array(list(edits), np.int32)), len(edits)
            heap.add(numbers)
        sharpness, key = 0.0, 0
        if sampling.temperature > 0:
            sharpness = min(max(1 / sampling.temperature, 1e-30), 1e30)
            key = _mix(_mix(_mix(sampling.seed, 0), sampling.choice), position + 1)
        return (
            *(row, target, -1 if top_count is None else top_count),
            *(min(sampling.top_k, self.vocab_size), sharpness, sampling.top_p),
            *(max(sampling.min_p, _NEGLIGIBLE_WEIGHT), mask_start, edits_start, edit_count, key),
        )


def padding(shape: Shape) -> NDArray[np.int32]:
    """A pass that touches no page."""
    return _records(shape, [], [], [])


def read_outcomes(segments: Sequence[Segment], words: NDArray[np.int32], into: StepResult) -> None:
    floats, row = words.view(np.float32), 0
    token_ids: list[int] = words[:, 0].tolist()
    for segment in segments:
        count = segment.sampling.top_logprob_count
        for target in segment.targets:
            is_scored = token_ids[row] != NO_TOKEN and (count is not None or target != SAMPLE)
            into.token_ids.append(token_ids[row])
            into.logprobs.append(float(floats[row, 1]) if is_scored else math.nan)
            ranks = range(2, 2 + 2 * (count or 0), 2) if is_scored else ()
            top = [(int(words[row, at]), float(floats[row, at + 1])) for at in ranks]
            into.top_logprobs.append(top)
            row += 1


def _records(
    shape: Shape, rows: list[_Record], tiles: list[_Record], targets: list[_Record]
) -> NDArray[np.int32]:
    rows = rows + [_PADDING_ROW] * (shape.row_count - len(rows))
    tiles = tiles + [_PADDING_TILE] * (shape.tile_count - len(tiles))
    targets = targets + [_PADDING_TARGET] * (shape.target_count - len(targets))
    integers = np.array(rows + tiles, np.int32).ravel()
    return np.concatenate([integers, np.array(targets, TARGET).view(np.int32)])


class _Heap:
    def __init__(self, start: int) -> None:
        self.parts: list[NDArray[np.int32]] = []
        self._end = start

    def add(self, words: NDArray[np.int32]) -> int:
        self.parts.append(words)
        self._end += len(words)
        return self._end - len(words)


def _edits(sampling: Sampling, history: Sequence[int], position: int) -> dict[int, list[float]]:
    """Logit edits by token id: a bias, a repetition penalty, and what is then taken off."""
    edits: dict[int, list[float]] = {}
    if sampling.needs_history:
        seen, penalty = history[: position + 1], sampling.repetition_penalty
        edits = {token_id: [0.0, penalty, 0.0] for token_id in set(seen) if penalty != 1}
        for token_id, count in Counter(seen[sampling.prompt_length :]).items():
            taken_off = sampling.presence_penalty + sampling.frequency_penalty * count
            edits[token_id] = [0.0, penalty, taken_off]
    for token_id, bias in sampling.logit_bias:
        edits.setdefault(token_id, [0.0, 1.0, 0.0])[0] += bias
    if position + 1 < sampling.suppressed_until:
        edits |= {token_id: [0.0, 1.0, math.inf] for token_id in sampling.suppressed_ids}
    return edits


def _mix(key: int, index: int) -> int:
    """SplitMix64, as in the kernels."""
    bits = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31
