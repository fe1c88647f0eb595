"""One planned batch, and what running it gave."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ropeway.compute.batch import SAMPLE, Batch, StepResult
from ropeway.engine.cache.transfers import Transfers
from ropeway.engine.request_state import RequestState
from ropeway.engine.speculation.draft import Draft


@dataclass(slots=True, eq=False)
class Tick:
    """The scheduler's plan for one forward pass."""

    planned_at_s: float
    batch: Batch = field(default_factory=Batch)
    reqs: list[RequestState] = field(default_factory=list)
    """One for each of the batch's segments."""
    transfers: Transfers | None = None
    """A tick may have these and no segments."""
    encoding: tuple[RequestState, float] | None = None
    """A request whose `inserts` are worked on before the batch, and for how many seconds."""
    runs_singly: bool = False
    """Each segment is a step of its own, so that a failure shows whose it is."""
    drafts: dict[int, Draft] = field(default_factory=dict)
    """By index of segment, for those that have a grammar or may be guessed for."""
    passed_over: list[RequestState] = field(default_factory=list)
    """Running requests whose prefill got no share of this tick."""
    was_cut: bool = False
    """Some segments were taken out as it was run, since their grammars' masks were not ready."""
    decode_units: float = 0.0
    prefill_units: float = 0.0

    def samples(self, index: int) -> bool:
        """Whether a segment reaches its request's last token, and so samples the next."""
        return SAMPLE in self.batch.segments[index].targets[-1:]

    def known_end(self, index: int) -> int:
        """The position after a segment's last token, its draft aside."""
        segment, draft = self.batch.segments[index], self.drafts.get(index)
        drafted_count = len(draft.token_ids) if draft else 0
        return segment.start_position + len(segment.token_ids) - drafted_count

    def leave_out(self, indices: set[int]) -> None:
        segments = self.batch.segments
        self.was_cut = True
        kept = [index for index in range(len(self.reqs)) if index not in indices]
        self.drafts = {new: self.drafts[old] for new, old in enumerate(kept) if old in self.drafts}
        self.reqs = [self.reqs[index] for index in kept]
        segments[:] = [segments[index] for index in kept]


class TickOutcome(NamedTuple):
    """The tokens and the errors that running a tick gave."""

    result: StepResult
    """Has no entries for the segments that failed."""
    failures: dict[int, Exception]
    """By index of segment."""
    was_retried: bool = False
    encoding_failure: Exception | None = None
    encoded_end: int | None = None
    """How far the request of `Tick.encoding` is computed, if that has changed."""
