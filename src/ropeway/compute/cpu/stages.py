"""Runs a program over one segment in short pieces, so that other work can go between them.

A segment whose tokens all see each other can't be cut into chunks. But only attention needs every
row's keys, and all else works row by row. So the program is cut into stages on either side of each
attention, and a piece is one stage on some of the rows.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.batch import Segment
from ropeway.compute.buffers import assign_buffers, values_of
from ropeway.compute.cpu import _native
from ropeway.compute.cpu.device import DEVICE
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.program import Attention, Given, Program, Value, multiplied_matrices

Floats = NDArray[np.float32]
Work = Generator[None, None, Floats]
"""It yields whenever its time is up."""

# Each piece reads its stage's weights once. With more rows than this it is no faster.
_LEAST_ROWS, _MOST_ROWS = 48, 576


@dataclass
class Shift:
    """The threads that work may use until it next yields, and when it should."""

    cpu: _native.Cpu
    deadline_s: float


class CpuJob:
    """A `Job` that borrows threads from the device for each of its shifts."""

    def __init__(
        self, start: Callable[[Shift], Work], instruction_set: str, thread_count: int
    ) -> None:
        self._start, self._kind_of_pool = start, (instruction_set, thread_count)
        self._started: tuple[Shift, Work] | None = None

    def advance(self, deadline_s: float) -> Floats | None:
        pool = DEVICE.acquire_pool(*self._kind_of_pool)
        try:
            if self._started is None:
                self._started = (shift := Shift(pool.cpu, deadline_s)), self._start(shift)
            shift, work = self._started
            shift.cpu, shift.deadline_s = pool.cpu, deadline_s
            return next(work)
        except StopIteration as finished:
            rows: Floats = finished.value
            return rows
        finally:
            pool.in_use.release()


class _Stage(NamedTuple):
    steps: tuple[int, int]
    attends: bool
    products_per_row: int
    """Of attention, for each key."""


class StagedProgram:
    """A program's stages, and how long they have been found to take.

    One that gives logits is run only until its last keys are stored.
    """

    def __init__(self, program: Program) -> None:
        ops = program.ops
        attentions = [index for index, op in enumerate(ops) if isinstance(op, Attention)]
        end = attentions[-1] if program.gives_logits else len(ops)
        cuts = {0, end, *attentions, *(index + 1 for index in attentions if index < end)}
        self._stages = [_stage(program, *steps) for steps in pairwise(sorted(cuts))]
        buffers, self._widths = assign_buffers(program, lambda value: value.width)
        self._given = [buffers[op.output] for op in ops if isinstance(op, Given)]
        self._output = buffers[ops[end - 1].output]
        self._lasting = {*self._given, self._output}
        first_stages: dict[Value, _Stage] = {}
        for stage in self._stages:
            for value in (value for op in ops[slice(*stage.steps)] for value in values_of(op)):
                if first_stages.setdefault(value, stage) is not stage:
                    self._lasting.add(buffers[value])
        self._products_per_s = dict.fromkeys((False, True), 0.0)
        """Of matrices, and of attention."""

    def run(
        self,
        segment: Segment,
        new_runner: Callable[[_native.Cpu], _native.Runner],
        shift: Shift,
        given: Callable[[range], Sequence[Floats]] = lambda rows: (),
    ) -> Work:
        """Gives the last op's rows. `given` makes some rows of each `Given` op's output."""
        row_count = len(segment.token_ids)
        buffers = [
            _allocate_floats(row_count * (index in self._lasting), _native.row_stride(width))
            for index, width in enumerate(self._widths)
        ]
        flat = [buffer.ravel() for buffer in buffers]
        cpu = runner = None
        for stage in self._stages:
            key_count = segment.start_position + row_count if stage.attends else 1
            row_cost, start = stage.products_per_row * key_count, 0
            while left := row_count - start:
                if self._affordable_rows(stage, row_cost, shift) < _LEAST_ROWS:
                    yield
                most = max(self._affordable_rows(stage, row_cost, shift), _LEAST_ROWS)
                end = start + math.ceil(left / math.ceil(left / most))
                if runner is None or cpu is not shift.cpu:
                    cpu, runner = shift.cpu, new_runner(shift.cpu)
                if stage is self._stages[0]:
                    for index, rows in zip(self._given, given(range(start, end)), strict=True):
                        buffers[index][start:end, : rows.shape[1]] = rows
                started_s = perf_counter()
                runner.run_piece(segment, stage.steps, (start, end), flat)
                rate = (end - start) * row_cost / max(perf_counter() - started_s, 1e-6)
                known = self._products_per_s[stage.attends] or rate
                self._products_per_s[stage.attends] = min(rate, (known + rate) / 2)
                start = end
        return buffers[self._output][:, : self._widths[self._output]]

    def _affordable_rows(self, stage: _Stage, row_cost: int, shift: Shift) -> float:
        rate = self._products_per_s[stage.attends]
        return rate and min((shift.deadline_s - perf_counter()) * rate / row_cost, _MOST_ROWS)


def _stage(program: Program, start: int, end: int) -> _Stage:
    if isinstance(first := program.ops[start], Attention):
        return _Stage((start, end), True, 2 * first.output.width)
    matrices = (matrix for op in program.ops[start:end] for matrix in multiplied_matrices(op))
    products = sum(math.prod(weight.shape) for matrix in matrices for weight in matrix.weights)
    return _Stage((start, end), False, products)


def _allocate_floats(row_count: int, stride: int) -> Floats:
    return allocate(4 * row_count * stride).view(np.float32).reshape(row_count, stride)
