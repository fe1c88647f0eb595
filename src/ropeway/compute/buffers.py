"""Gives a program's values as few buffers as will hold them."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TypeVar

from ropeway.compute.program import Op, Program, Value

KindT = TypeVar("KindT", bound=Hashable)


def assign_buffers(
    program: Program, kind_of: Callable[[Value], KindT]
) -> tuple[dict[Value, int], list[KindT]]:
    """The buffer of each value but the logits, and each buffer's kind.

    A value takes over the buffer of a dead one of the same kind, so that it stays in cache.
    """
    last_use = {value: index for index, op in enumerate(program.ops) for value in values_of(op)}
    buffers: dict[Value, int] = {}
    kinds: list[KindT] = []
    free_by_kind: defaultdict[KindT, list[int]] = defaultdict(list)
    for index, op in enumerate(program.ops[:-1] if program.gives_logits else program.ops):
        if op.output not in buffers:
            free = free_by_kind[kind_of(op.output)]
            if not free:
                free.append(len(kinds))
                kinds.append(kind_of(op.output))
            buffers[op.output] = free.pop()
        for value in dict.fromkeys(values_of(op)):
            if last_use[value] == index:
                free_by_kind[kind_of(value)].append(buffers[value])
    return buffers, kinds


def values_of(op: Op) -> list[Value]:
    return [field for field in vars(op).values() if isinstance(field, Value)]
