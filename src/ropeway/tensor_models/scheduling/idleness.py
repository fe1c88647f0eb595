"""Times the sequences that have nothing to do."""

from collections import Counter, OrderedDict
from math import inf

from ropeway.tensor_models.request import SequenceId
from ropeway.tensor_models.scheduling.sequence import Sequence


class IdleTimers:
    def __init__(self, max_idle_s: float) -> None:
        self._max_idle_s = max_idle_s
        self._due_s = OrderedDict[Sequence, float]()  # With one limit, the oldest is due first.
        self._holds = Counter[SequenceId]()
        self.max_count = inf
        """While more than this many are idle, the oldest is due at once."""

    @property
    def next_due_s(self) -> float:
        return next(iter(self._due_s.values()), inf)

    @property
    def held_ids(self) -> set[SequenceId]:
        return set(self._holds)

    def start(self, sequence: Sequence, now: float) -> None:
        if sequence.id not in self._holds:
            self._due_s[sequence] = now + self._max_idle_s

    def stop(self, sequence: Sequence) -> None:
        self._due_s.pop(sequence, None)

    def pop_due(self, now: float) -> Sequence | None:
        if self.next_due_s <= now or len(self._due_s) > self.max_count:
            return self._due_s.popitem(last=False)[0]
        return None

    def hold(self, sequence_id: SequenceId) -> None:
        """No timer starts for this id until it has been released as often as it was held."""
        self._holds[sequence_id] += 1

    def release(self, sequence_id: SequenceId) -> bool:
        """Whether that was its last hold."""
        self._holds[sequence_id] -= 1
        if self._holds[sequence_id]:
            return False
        del self._holds[sequence_id]
        return True
