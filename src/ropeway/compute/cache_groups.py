"""Sorts attention layers into groups whose pages are all of one size.

A page holds one group's layers, and a group's layers have one window. So a windowed group can give
a page back while the others keep theirs, and any group can take that page next.
"""

from dataclasses import dataclass
from itertools import accumulate

from ropeway.compute.program import Attention, Program

# Groups of fewer layers fill their pages better, but make every page table longer.
_MAX_EMPTY_SHARE = 1 / 8


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[int | None, ...]
    group_by_op: dict[Attention, int]
    """For the layers that store keys and values."""


def group_caches(program: Program) -> CacheGroups:
    layers_by_window: dict[int | None, list[Attention]] = {}
    for op in program.ops:
        if isinstance(op, Attention) and not op.source:
            layers_by_window.setdefault(op.window, []).append(op)
    kinds = list(layers_by_window.values())
    widest = max((_width(op) for kind in kinds for op in kind), default=0)
    sizes = {size for kind in kinds for size in accumulate(map(_width, kind)) if size >= widest}
    # The largest size that fills its pages or, if none does, the smallest.
    groups: list[list[Attention]] = []
    for size in sorted(sizes, reverse=True):
        groups = [group for kind in kinds for group in _cut(kind, size)]
        if _fills_pages(groups, size):
            break
    return CacheGroups(
        tuple(group[0].window for group in groups),
        {op: index for index, group in enumerate(groups) for op in group},
    )


def _width(*layers: Attention) -> int:
    return sum(op.kv_head_count * op.head_dim for op in layers)


def _cut(layers: list[Attention], size: int) -> list[list[Attention]]:
    groups: list[list[Attention]] = []
    room = 0
    for op in layers:
        if _width(op) > room:
            groups.append([])
            room = size
        groups[-1].append(op)
        room -= _width(op)
    return groups


def _fills_pages(groups: list[list[Attention]], size: int) -> bool:
    """Pages with no window are kept longest, so they may have no empty part at all."""
    widths = [_width(*group) for group in groups]
    return size * len(groups) <= (1 + _MAX_EMPTY_SHARE) * sum(widths) and all(
        width == size for group, width in zip(groups, widths, strict=True) if not group[0].window
    )
