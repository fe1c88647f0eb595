"""Sorts attention layers into groups whose pages are all of one size.

A page holds one group's layers, and a group's layers have one window. So a windowed group can give
a page back while the others keep theirs, and any group can take that page next.
"""

from collections import Counter
from dataclasses import dataclass

from ropeway.compute.program import Attention, Program

# Groups of fewer layers fill their pages better, but make every page table longer.
_MAX_EMPTY_SHARE = 1 / 8


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[int | None, ...]
    group_by_op: dict[Attention, int]


def group_caches(program: Program) -> CacheGroups:
    layers = [op for op in program.ops if isinstance(op, Attention)]
    layer_counts = Counter(op.window for op in layers)
    size = max((n for n in range(1, len(layers) + 1) if _fills_pages(n, layer_counts)), default=1)
    windows: list[int | None] = []
    group_by_op: dict[Attention, int] = {}
    for window in layer_counts:
        alike = [op for op in layers if op.window == window]
        for start in range(0, len(alike), size):
            group_by_op |= dict.fromkeys(alike[start : start + size], len(windows))
            windows.append(window)
    return CacheGroups(tuple(windows), group_by_op)


def _fills_pages(size: int, layer_counts: Counter[int | None]) -> bool:
    """Pages with no window are kept longest, so they may have no empty part at all."""
    empty_count = sum(-count % size for count in layer_counts.values())
    return layer_counts[None] % size == 0 and empty_count <= _MAX_EMPTY_SHARE * layer_counts.total()
