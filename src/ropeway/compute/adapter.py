"""A LoRA adapter, as terms to add to a program's products."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.program import Linear, Matrix, Program


class LowRank(NamedTuple):
    """Adds `up @ down` to a matrix."""

    down: NDArray[np.float32]
    """[rank, inputs]"""
    up: NDArray[np.float32]
    """[outputs, rank], with the adapter's scale in it."""


def terms_by_op(program: Program, modules: Mapping[str, LowRank]) -> Iterator[tuple[int, LowRank]]:
    """The index and the term of each op whose matrix has rows of one of these modules."""
    for index, op in enumerate(program.ops):
        if isinstance(op, Linear) and (term := _stacked(op.matrix, modules)):
            yield index, term


def _stacked(matrix: Matrix, modules: Mapping[str, LowRank]) -> LowRank | None:
    """Each module keeps ranks of its own, which reach its rows alone."""
    names = dict.fromkeys(weight.module.name for weight in matrix.weights if weight.module)
    ranks: dict[str, slice] = {}
    rank_count = 0
    for name in filter(modules.__contains__, names):
        ranks[name] = slice(rank_count, rank_count + len(modules[name].down))
        rank_count = ranks[name].stop
    if not ranks:
        return None
    ups = [np.zeros((weight.shape[0], rank_count), np.float32) for weight in matrix.weights]
    for weight, up in zip(matrix.weights, ups, strict=True):
        if (module := weight.module) and module.name in ranks:
            up[:, ranks[module.name]] = modules[module.name].up[np.asarray(module.rows)]
    return LowRank(np.concatenate([modules[name].down for name in ranks]), np.concatenate(ups))
