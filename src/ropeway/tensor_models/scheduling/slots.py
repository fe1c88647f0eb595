"""A model's slots, over all of its instances, and the sequences that take them."""

from dataclasses import dataclass, field
from heapq import heappop, heappush

from ropeway.core.sequence import Sequence
from ropeway.tensor_models.request import Request
from ropeway.tensor_models.tensors import Tensors


@dataclass(slots=True, eq=False)
class SlotSequence(Sequence[Request]):
    """A sequence that runs in a slot. `slot` and `instance` are -1 while it has none."""

    id_control: Tensors = field(default_factory=dict)
    slot: int = -1
    instance: int = -1
    has_run: bool = False


class Slots:
    """The free list of slots. They are numbered across instances, which spreads the load."""

    def __init__(self, slots_each: int, instance_count: int) -> None:
        self.count = slots_each * instance_count
        self._instance_count = instance_count
        self._freed: list[int] = []
        self._first_fresh = 0
        """Those from here on have never been used. There may be too many to list."""

    @property
    def in_use(self) -> int:
        return self._first_fresh - len(self._freed)

    def take(self) -> tuple[int, int]:
        """(slot, instance). One must be free."""
        if self._freed:
            return divmod(heappop(self._freed), self._instance_count)
        self._first_fresh += 1
        return divmod(self._first_fresh - 1, self._instance_count)

    def give_back(self, slot: int, instance: int) -> None:
        heappush(self._freed, slot * self._instance_count + instance)
