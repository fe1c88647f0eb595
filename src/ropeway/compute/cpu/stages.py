"""Runs a program over a grid of given rows in short pieces, so that other work can go between.

Attention needs every row's keys, and all else works row by row. So the program is cut into stages
on either side of each attention, and a piece is one stage on some of the rows.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.buffers import assign_buffers, values_of
from ropeway.compute.cpu import _native
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.program import Attention, Given, Program, multiplied_matrices

ResultT = TypeVar("ResultT")

Floats = NDArray[np.float32]
Work = Generator[None, None, ResultT]
"""It yields whenever its time is up."""

# Each piece reads its stage's weights once. With more rows than this it is no faster.
_LEAST_ROWS, _MOST_ROWS = 48, 576


@dataclass
class Shift:
    """The threads that work may use until it next yields, and when it should."""

    cpu: _native.Cpu
    deadline_s: float


@dataclass
class _Stage:
    steps: tuple[int, int]
    attends: bool
    products_per_row: int
    """Of attention, for each key."""


class StagedProgram:
    """A lowered program that starts with `Given` ops. It learns how long its pieces take."""

    def __init__(self, program: Program, lowered: _native.Program, kv_format: _native.Format):
        self._lowered, self._kv_format = lowered, kv_format
        ops = program.ops
        cuts = {0, len(ops)}
        cuts.update(
            i + end for i, op in enumerate(ops) if isinstance(op, Attention) for end in (0, 1)
        )
        self._stages = [_stage(program, *steps) for steps in pairwise(sorted(cuts))]
        buffers, self._widths = assign_buffers(program, lambda value: value.width)
        self._given = [buffers[op.output] for op in ops if isinstance(op, Given)]
        self._output = buffers[ops[-1].output]
        self._lasting = {*self._given, self._output}
        for cut in cuts:
            written = {op.output for op in ops[:cut]}
            self._lasting |= {buffers[v] for op in ops[cut:] for v in values_of(op) if v in written}
        self._products_per_s = dict.fromkeys((False, True), 0.0)
        """Of matrices, and of attention."""

    def run(
        self, grid: tuple[int, int], given: Callable[[range], Sequence[Floats]], shift: Shift
    ) -> Work[Floats]:
        """Gives the last op's rows. `given` makes some rows of each `Given` op's output."""
        row_count = math.prod(grid)
        buffers = [
            _allocate_floats(row_count, _native.row_stride(width))
            if index in self._lasting
            else np.empty((0, 0), np.float32)
            for index, width in enumerate(self._widths)
        ]
        flat = [buffer.ravel() for buffer in buffers]
        page_count = -(-row_count // _native.PAGE_TOKENS)
        pages = allocate(page_count * self._lowered.page_bytes(self._kv_format))
        cpu = runner = None
        for stage in self._stages:
            row_cost = stage.products_per_row * (row_count if stage.attends else 1)
            start = 0
            while start < row_count:
                if self._affordable_rows(stage, row_cost, shift) < _LEAST_ROWS:
                    yield
                most = min(
                    max(self._affordable_rows(stage, row_cost, shift), _LEAST_ROWS), _MOST_ROWS
                )
                left = row_count - start
                end = start + math.ceil(left / math.ceil(left / most))
                if runner is None or cpu is not shift.cpu:
                    cpu = shift.cpu
                    runner = _native.Runner(cpu, self._lowered, self._kv_format, pages)
                if stage is self._stages[0]:
                    for index, rows in zip(self._given, given(range(start, end)), strict=True):
                        buffers[index][start:end, : rows.shape[1]] = rows
                started_s = perf_counter()
                runner.run_piece(grid, stage.steps, (start, end), flat)
                rate = (end - start) * row_cost / max(perf_counter() - started_s, 1e-6)
                known = self._products_per_s[stage.attends] or rate
                self._products_per_s[stage.attends] = min(rate, (known + rate) / 2)
                start = end
        return buffers[self._output][:, : self._widths[self._output]]

    def _affordable_rows(self, stage: _Stage, row_cost: int, shift: Shift) -> float:
        if not (rate := self._products_per_s[stage.attends]):
            return 0
        return (shift.deadline_s - perf_counter()) * rate / row_cost


def _stage(program: Program, start: int, end: int) -> _Stage:
    if isinstance(first := program.ops[start], Attention):
        return _Stage((start, end), True, 2 * first.output.width)
    matrices = (matrix for op in program.ops[start:end] for matrix in multiplied_matrices(op))
    return _Stage((start, end), False, sum(m.input_width * m.output_width for m in matrices))


def _allocate_floats(row_count: int, stride: int) -> Floats:
    return allocate(4 * row_count * stride).view(np.float32).reshape(row_count, stride)
