"""Starts the kernels of a program's ops, over buffers that never move, as graphs need."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from ropeway.compute.buffers import assign_buffers
from ropeway.compute.cache_groups import group_caches
from ropeway.compute.cuda import layout
from ropeway.compute.cuda.kernels import attention, products, rows, sampling
from ropeway.compute.cuda.kernels.cache import LayerCache, store_heads
from ropeway.compute.cuda.weights import DeviceWeights
from ropeway.compute.program import (
    Angles,
    Attention,
    Embed,
    Linear,
    Normalize,
    Op,
    Program,
    Value,
)


class _Pass(NamedTuple):
    rows: torch.Tensor
    tiles: torch.Tensor
    targets: torch.Tensor
    pages: torch.Tensor
    is_replayed: bool


def lay_out_page(program: Program) -> tuple[dict[Attention, int], int]:
    """Where each layer starts among a page's values, and how many a page has."""
    offsets, used = {}, Counter[int]()
    for op, group in group_caches(program).group_by_op.items():
        offsets[op] = used[group]
        used[group] += 2 * op.kv_head_count * layout.PAGE_TOKENS * op.head_dim
    return offsets, max(used.values())


class Forward:
    """A forward pass in `dtype`. The residual stream, norms, softmax and logits are float32."""

    def __init__(self, program: Program, dtype: torch.dtype, device: torch.device) -> None:
        layers = [op for op in program.ops if isinstance(op, Attention)]
        self._groups, self._offsets = group_caches(program), lay_out_page(program)[0]
        self.cache_windows = self._groups.windows
        page_count = -(-program.max_positions // layout.PAGE_TOKENS) + 1
        self.layout = layout.Layout(
            program.vocab_size,
            layers[0].head_count // layers[0].kv_head_count,
            page_count * len(self.cache_windows),
        )
        self._weights = DeviceWeights(program, dtype, device)

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        in_float32 = {op.output for op in program.ops if isinstance(op, Embed | Angles)}
        numbers, kinds = assign_buffers(
            program, lambda value: (value.width, torch.float32 if value in in_float32 else dtype)
        )
        buffers = [zeros(layout.MAX_ROWS, width, dtype=kind) for width, kind in kinds]
        self._buffers = {value: buffers[number] for value, number in numbers.items()}
        self._staging = cache(lambda width, kind: zeros(layout.MAX_ROWS, width, dtype=kind))
        self._partials = zeros(
            max(
                *map(attention.partial_floats, layers),
                *(matrix.partial_floats for matrix in self._weights.matrices.values()),
            )
        )
        self._logits = zeros(2, layout.MAX_TARGETS, program.vocab_size)
        self.words = zeros(self.layout.max_words, dtype=torch.int32)
        self.outcomes = zeros(layout.MAX_TARGETS, layout.OUTCOME_WORDS, dtype=torch.int32)
        *body, head = program.ops
        assert isinstance(head, Linear)
        self._steps = [*map(self._step_of, body), self._head_step(head)]

    def run(self, shape: layout.Shape, pages: torch.Tensor) -> None:
        """Start one pass's kernels, which read `words` and write `outcomes`."""
        rows_end, tiles_end, targets_end = shape.section_ends
        current = _Pass(
            self.words[:rows_end].view(-1, layout.ROW_WORDS),
            self.words[rows_end:tiles_end].view(-1, layout.TILE_WORDS),
            self.words[tiles_end:targets_end].view(-1, layout.TARGET.itemsize // 4),
            pages,
            shape.is_replayed,
        )
        for step in self._steps:
            step(current)

    def _step_of(self, op: Op) -> Callable[[_Pass], None]:
        output = self._buffers[op.output]
        match op:
            case Embed(by_position=by_position, accumulate=accumulate, scale=scale):
                table = self._weights.matrices[op.table].weights
                return lambda current: rows.embed(
                    *(table, current.rows, self.outcomes, output),
                    by_position=by_position,
                    accumulate=accumulate,
                    scale=scale,
                )
            case Angles(scale=scale):
                long = op.frequencies if op.long_frequencies is None else op.long_frequencies
                frequencies = self._weights.tensor(np.stack([op.frequencies, long]))
                return lambda current: rows.angles(frequencies, scale, current.rows, output)
            case Normalize(accumulate=accumulate):
                norm, inputs = self._weights.norm(op.norm), self._buffers[op.input]
                return lambda current: rows.normalize(
                    norm, inputs, output, len(current.rows), accumulate=accumulate
                )
            case Linear():
                multiply = self._product(op, output)
                return lambda current: multiply(len(current.rows), None)
            case Attention():
                return self._attention_step(op, output)
        raise TypeError(f"{type(op).__name__} has no CUDA kernel.")

    def _product(
        self, op: Linear, output: torch.Tensor
    ) -> Callable[[int, torch.Tensor | None], None]:
        matrix, inputs = self._weights.matrices[op.matrix], self._buffers[op.input]
        norm = self._weights.norm(op.norm) if op.norm else None
        staged = self._staging(op.input.width, matrix.weights.dtype) if norm else inputs

        def run(count: int, targets: torch.Tensor | None) -> None:
            if norm:
                rows.normalize(norm, inputs, staged, count, targets=targets)
            products.multiply(
                matrix, staged, output, self._partials, count, op.activation, op.accumulate
            )

        return run

    def _head_step(self, op: Linear) -> Callable[[_Pass], None]:
        assert op.norm, "The head's norm is what gathers the targets' rows."
        multiply = self._product(op, self._logits[0])

        def run(current: _Pass) -> None:
            if len(current.targets):
                multiply(len(current.targets), current.targets)
                sampling.decide(self.words, current.targets, self._logits, self.outcomes)

        return run

    def _attention_step(self, op: Attention, output: torch.Tensor) -> Callable[[_Pass], None]:
        heads, angles = self._buffers[op.input], self._buffer_of(op.angles)
        queries = self._staging(op.output.width, heads.dtype)
        place = self._offsets[op], self._groups.group_by_op[op], len(self.cache_windows)
        norms = None
        if op.query_norm and op.key_norm:
            norms = self._weights.norm(op.query_norm), self._weights.norm(op.key_norm)

        def run(current: _Pass) -> None:
            layer = LayerCache(current.pages, *place)
            store_heads(op, norms, layer, self.words, current.rows, heads, angles, queries)
            partials = self._partials if current.is_replayed else None
            attention.attend(
                op, layer, self.words, current.rows, current.tiles, queries, partials, output
            )

        return run

    def _buffer_of(self, value: Value | None) -> torch.Tensor | None:
        return self._buffers[value] if value else None
