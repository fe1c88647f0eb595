"""A sequence's life: its id, START and END, the order of its requests, and its idle time.

Nothing here owns a clock or runs a request. `now` is seconds on the caller's clock.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any, Generic, Literal, Protocol, Self, TypeAlias, TypeVar

from ropeway.core.errors import InvalidRequestError

SequenceId: TypeAlias = int | str
"""0 and "" mean none. The integer 5 and the string "5" are different sequences."""
State: TypeAlias = dict[str, Any]
"""What one request of a sequence leaves to the next, by name."""
IdleOutcome: TypeAlias = Literal["expired", "cancelled", "parked"]

MAX_SEQUENCE_ID_CHARACTERS = 128
_MAX_END_CAUSES = 4096


class UnknownSequenceError(InvalidRequestError):
    """The request continues a sequence that never started, has ended or has expired."""

    def __init__(self, sequence_id: SequenceId, model_name: str, cause: str = "") -> None:
        super().__init__(
            f"inference request for sequence {sequence_id} to model '{model_name}' must specify "
            "the START flag on the first request of the sequence" + (cause and f". {cause}"),
            "sequence_start",
        )
        self.sequence_id = sequence_id
        self.model_name = model_name

    def naming(self, sequence_id: SequenceId) -> "UnknownSequenceError":
        """The same error, for a client that knows the sequence by another id."""
        error = UnknownSequenceError(sequence_id, self.model_name)
        old, new = f"sequence {self.sequence_id} ", f"sequence {sequence_id} "
        error.args = (str(self).replace(old, new, 1),)
        return error


class _Request(Protocol):
    sequence_id: SequenceId
    start: bool
    end: bool
    finished: bool


_R = TypeVar("_R", bound=_Request)


@dataclass(slots=True, eq=False)
class Sequence(Generic[_R]):
    """One sequence, from its START to its END. It runs one request at a time."""

    id: SequenceId
    queue: deque[_R] = field(default_factory=deque)
    running: _R | None = None
    accepting: bool = True
    """False once its last request has arrived."""
    state: State = field(default_factory=dict)
    next_state: State | None = None
    """What `state` becomes when the running request is committed; None once that has failed."""
    is_blocked: bool = False
    """Whether it waits for an older sequence of its id, so that the model sees them in order."""
    successor: Self | None = None
    end_cause: str = ""
    """Why it is over, for a client that tries to go on."""

    def answered_state(self) -> State | None:
        """The state after its last answered request. None if it has had none, or is over."""
        state, unanswered = self.state, list(self.queue)
        if self.running and not self.running.finished:
            unanswered.insert(0, self.running)
        elif self.running:
            if self.running.end:
                return None
            state = self.state if self.next_state is None else self.next_state
        is_abandoned = not self.accepting and not any(request.end for request in unanswered)
        if is_abandoned or (unanswered and unanswered[0].start):
            return None
        return state


_S = TypeVar("_S", bound=Sequence[Any])


class SequenceTable(Generic[_S]):
    """One model's live sequences. It calls nobody but `make`, so nobody can re-enter it.

    Its owner runs each sequence's queue, and calls `rest` when that is empty or `remove` when the
    sequence is over. After any change, and at `next_due_s`, it drains `pop_idle` and then
    `pop_unblocked`.
    """

    def __init__(
        self, model_name: str, max_idle_s: float, make: Callable[[SequenceId], _S]
    ) -> None:
        self.live: dict[_S, None] = {}
        """Oldest first."""
        self.newest: dict[SequenceId, _S] = {}
        self.holds = Counter[SequenceId]()
        self.expired_count = 0
        self.parks = False
        self._model_name = model_name
        self._max_idle_s = max_idle_s
        self._make = make
        self._max_idle_count = inf
        self._due_s = OrderedDict[_S, float]()  # With one limit, the oldest is due first.
        self._unblocked = deque[_S]()
        self._end_causes = OrderedDict[SequenceId, str]()

    @property
    def next_due_s(self) -> float:
        return next(iter(self._due_s.values()), inf)

    def is_accepting(self, sequence_id: SequenceId) -> bool:
        return sequence_id in self.newest and self.newest[sequence_id].accepting

    def enqueue(self, request: _Request) -> _S:
        """Add a request to its sequence, which a START begins; or raise and change nothing."""
        sequence = self.newest.get(request.sequence_id)
        if sequence is None or not sequence.accepting:
            predecessor, sequence = sequence, self._make(request.sequence_id)
            if not request.start:
                cause = predecessor.end_cause if predecessor else self._end_causes.get(sequence.id)
                raise UnknownSequenceError(request.sequence_id, self._model_name, cause or "")
            self._add(sequence)
            if predecessor:
                predecessor.successor, sequence.is_blocked = sequence, True
        self._due_s.pop(sequence, None)
        sequence.queue.append(request)
        if request.end:
            sequence.accepting, sequence.end_cause = False, "It has had its END"
        return sequence

    def rest(self, sequence: _S, now: float) -> None:
        """Start the idle time of a sequence that has nothing to run."""
        if sequence.id not in self.holds:
            self._due_s[sequence] = now + self._max_idle_s

    def remove(self, sequence: _S) -> None:
        del self.live[sequence]
        if self.newest.get(sequence.id) is sequence:
            del self.newest[sequence.id]
            self._end_causes[sequence.id] = sequence.end_cause
            if len(self._end_causes) > _MAX_END_CAUSES:
                self._end_causes.popitem(last=False)
        self._due_s.pop(sequence, None)
        if sequence.successor:
            self._unblocked.append(sequence.successor)

    def abandon(self, sequence_id: SequenceId) -> None:
        """Cancel a sequence whose END will never come, once its queued requests have run."""
        if sequence := self.newest.get(sequence_id):
            sequence.accepting = False
            sequence.end_cause = sequence.end_cause or (
                "It was given up when an earlier request failed or was cancelled"
            )
            if sequence.running is None and not sequence.queue:
                self._due_s[sequence] = -inf
                self._due_s.move_to_end(sequence, last=False)

    def hold(self, sequence_id: SequenceId) -> None:
        """Keep a sequence from being idle, while work for it goes on elsewhere."""
        self.holds[sequence_id] += 1
        if self.is_accepting(sequence_id):
            self._due_s.pop(self.newest[sequence_id], None)

    def release(self, sequence_id: SequenceId, now: float) -> None:
        self.holds[sequence_id] -= 1
        if not self.holds[sequence_id]:
            del self.holds[sequence_id]
            sequence = self.newest.get(sequence_id)
            if sequence and sequence.accepting and sequence.running is None and not sequence.queue:
                self.rest(sequence, now)

    def park_idle(self, max_count: int) -> None:
        """From now on, park at the idle limit, or sooner while more than `max_count` are idle."""
        self.parks, self._max_idle_count = True, max_count

    def resume(self, sequence_id: SequenceId, state: State, now: float) -> None:
        """Take back a parked sequence. No sequence of its id may be live."""
        sequence = self._make(sequence_id)
        sequence.state = state
        self._add(sequence)
        self.rest(sequence, now)

    def pop_idle(self, now: float) -> Iterator[tuple[_S, IdleOutcome]]:
        """The idle sequences whose time is up, for the owner to remove."""
        while self.next_due_s <= now or len(self._due_s) > self._max_idle_count:
            sequence = self._due_s.popitem(last=False)[0]
            if not sequence.accepting:
                yield sequence, "cancelled"
            elif self.parks:
                yield sequence, "parked"
            else:
                self.expired_count += 1
                sequence.end_cause = (
                    f"It expired after {self._max_idle_s:g} s with no request. To allow more, "
                    "raise max_sequence_idle_microseconds or, for a model with no config.pbtxt, "
                    "--max-sequence-idle-ms"
                )
                yield sequence, "expired"

    def pop_unblocked(self) -> Iterator[_S]:
        """Successors whose turn has come. They wait here so that a long chain cannot recurse."""
        while self._unblocked:
            sequence = self._unblocked.popleft()
            sequence.is_blocked = False
            if sequence in self.live:
                yield sequence

    def answered_states(self) -> dict[SequenceId, State]:
        """What each live sequence would go on from, if its open requests were to fail now."""
        states = {sequence.id: sequence.answered_state() for sequence in reversed(self.live)}
        return {id_: state for id_, state in states.items() if state is not None}

    def _add(self, sequence: _S) -> None:
        self.live[sequence] = None
        self.newest[sequence.id] = sequence
        self._end_causes.pop(sequence.id, None)


_T = TypeVar("_T")


class SequenceQueues(dict[SequenceId, deque[_T]]):
    """Each sequence's work in order, for a model that passes it on to others one at a time."""

    def push(self, sequence_id: SequenceId, work: _T) -> bool:
        """Whether it is the first, and so may go at once."""
        queue = self.setdefault(sequence_id, deque())
        queue.append(work)
        return len(queue) == 1

    def advance(self, sequence_id: SequenceId, done: _T) -> _T | None:
        """If `done` is first in its queue, remove it and return what may go next."""
        queue = self.get(sequence_id)
        if not queue or queue[0] is not done:
            return None
        queue.popleft()
        if not queue:
            del self[sequence_id]
        return queue[0] if queue else None
