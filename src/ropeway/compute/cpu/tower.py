"""Runs a vision tower on the CPU. Nothing of it is read or held until the first image comes."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from time import perf_counter

import numpy as np

from ropeway.compute.batch import Insert, Sampling, Segment
from ropeway.compute.cpu import _native
from ropeway.compute.cpu.device import DEVICE
from ropeway.compute.cpu.lowering import lower
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.cpu.stages import CpuJob, Floats, Shift, StagedProgram, Work
from ropeway.compute.cpu.weights import PackedWeights, matrix_shapes, read_floats
from ropeway.compute.program import Program
from ropeway.compute.tower import Job, Normalization, Pixels, Tower
from ropeway.core.errors import ModelLoadError


class CpuTower:
    """A `TileEncoder`. Only the thread that runs ticks may use it."""

    def __init__(
        self,
        record: Callable[[], Tower],
        normalization: Normalization,
        cpu: _native.Cpu,
        weight_format: str,
        kv_format: str,
    ) -> None:
        self._record, self._normalization = record, normalization
        self._kind_of_pool = cpu.instruction_set, cpu.thread_count
        self._formats = _native.Format[weight_format], _native.Format[kv_format]
        self._loaded: _LoadedTower | None = None

    def __call__(self, pixels: Pixels) -> Job:
        return CpuJob(partial(self._encode, pixels), *self._kind_of_pool)

    def _encode(self, pixels: Pixels, shift: Shift) -> Work:
        if self._loaded is None:
            self._loaded = _LoadedTower(self._record(), shift.cpu, *self._formats)
        return self._loaded.encode(pixels, self._normalization.levels(), shift)


class _GridProgram:
    """One of a tower's programs, laid out for the kernels."""

    def __init__(self, program: Program, weights: PackedWeights, kv_format: _native.Format) -> None:
        self._staged = StagedProgram(program)
        self._lowered, self._kv_format = lower(program, weights), kv_format

    def run(
        self, grid: tuple[int, int], given: Callable[[range], Sequence[Floats]], shift: Shift
    ) -> Work:
        row_count = math.prod(grid)
        page_ids = range(-(-row_count // _native.PAGE_TOKENS))
        pages = allocate(len(page_ids) * self._lowered.page_bytes(self._kv_format))
        new_runner = partial(
            _native.Runner, program=self._lowered, kv_format=self._kv_format, kv_memory=pages
        )
        places = Insert(0, np.empty((row_count, 0), np.float32), grid[1], is_bidirectional=True)
        page_ids = page_ids if pages.size else range(0)
        segment = Segment([0] * row_count, 0, page_ids, (), Sampling(), inserts=[places])
        return self._staged.run(segment, new_runner, shift, given)


class _LoadedTower:
    """A tower laid out for the kernels. Its first tile packs the weights, in pieces too."""

    def __init__(
        self,
        tower: Tower,
        cpu: _native.Cpu,
        weight_format: _native.Format,
        kv_format: _native.Format,
    ) -> None:
        self._tower = tower
        programs = tower.encoder, tower.projector
        shapes = {m: s for each in programs for m, s in matrix_shapes(each, weight_format).items()}
        self._weights = PackedWeights(cpu, shapes)
        with DEVICE.memory.reserving() as (self._reservation, free_bytes, _):
            if (needed_bytes := self._weights.memory.nbytes) > free_bytes:
                raise ModelLoadError(
                    f"The vision tower needs {needed_bytes >> 20} MiB, and {free_bytes >> 20} are "
                    "free. Unload a model, or lower kv_cache_tokens."
                )
            self._reservation.firm_bytes = needed_bytes
        self._unpacked = list(shapes)
        self._encoder, self._projector = (
            _GridProgram(each, self._weights, kv_format) for each in programs
        )
        side = math.isqrt(tower.position_table.shape[0])
        self._positions = read_floats(tower.position_table).reshape(side, side, -1)

    def encode(self, pixels: Pixels, levels: Floats, shift: Shift) -> Work:
        while self._unpacked:
            self._weights.cpu = shift.cpu
            self._weights.pack(self._unpacked[-1])
            self._unpacked.pop()
            if perf_counter() > shift.deadline_s:
                yield
        tower = self._tower
        size, merged = tower.patch_pixels, tower.merged_patches
        height, width = grid = pixels.shape[0] // size, pixels.shape[1] // size
        patches = _squares(pixels[: height * size, : width * size], size)

        def given_patches(indices: range) -> tuple[Floats, Floats]:
            rows, columns = np.divmod(indices, width)
            found = patches[rows, columns].reshape(len(indices), -1)
            values = np.empty(found.shape, np.float32)
            for channel in range(3):
                values[:, channel::3] = levels[channel].take(found[:, channel::3])
            return values, _interpolate(self._positions, grid, rows, columns)

        encoded = yield from self._encoder.run(grid, given_patches, shift)
        squares = _squares(encoded.reshape(height, width, -1), merged)

        def given_squares(indices: range) -> tuple[Floats]:
            found = squares[np.divmod(indices, width // merged)].reshape(
                len(indices), merged**2, -1
            )
            if tower.averages:
                return (reduce(np.add, found.swapaxes(0, 1)) / np.float32(merged**2),)
            return (found.reshape(len(indices), -1),)

        projected = yield from self._projector.run(squares.shape[:2], given_squares, shift)
        return projected.copy()


def _squares(grid: np.ndarray, side: int) -> np.ndarray:
    """A view: [square's row, square's column, row, column, values]."""
    height, width, depth = grid.shape
    return grid.reshape(height // side, side, width // side, side, depth).swapaxes(1, 2)


def _interpolate(
    table: Floats, grid: tuple[int, int], rows: np.ndarray, columns: np.ndarray
) -> Floats:
    """Bilinearly, with the grid's corners on the table's."""
    if grid == table.shape[:2]:
        exact: Floats = table[rows, columns]
        return exact
    total = np.zeros((len(rows), table.shape[2]), np.float32)
    for row, row_share in _neighbours(rows, grid[0], len(table)):
        for column, column_share in _neighbours(columns, grid[1], len(table)):
            total += table[row, column] * (row_share * column_share)[:, None]
    return total


def _neighbours(indices: np.ndarray, count: int, side: int) -> list[tuple[np.ndarray, Floats]]:
    below, remainder = np.divmod(indices * (side - 1), max(count - 1, 1))
    share = (remainder / max(count - 1, 1)).astype(np.float32)
    return [(below, 1 - share), (np.minimum(below + 1, side - 1), share)]
