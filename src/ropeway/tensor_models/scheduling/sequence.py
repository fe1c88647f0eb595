"""One sequence, from its START to its END."""

from collections import deque
from dataclasses import dataclass, field

from ropeway.tensor_models.request import Request, SequenceId
from ropeway.tensor_models.tensors import Tensors


@dataclass(slots=True, eq=False)
class Sequence:
    id: SequenceId
    id_control: Tensors
    queue: deque[Request] = field(default_factory=deque)
    running: Request | None = None
    slot: int = -1
    instance: int = -1
    accepting: bool = True
    """False once its last request has arrived."""
    has_run: bool = False
    state: Tensors = field(default_factory=dict)
    next_state: Tensors | None = None
    """What `state` becomes when the running request is committed; None once that has failed."""
    successor: "Sequence | None" = None
    """The next sequence of the same id, which waits so that the model sees them in order."""

    def answered_state(self) -> Tensors | None:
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
