"""A model's slots, over all of its instances."""

from heapq import heappop, heappush


class Slots:
    """They are numbered across instances, so the lowest free one also spreads the load."""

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
