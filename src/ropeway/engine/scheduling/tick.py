"""One planned batch, and what running it gave."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ropeway.compute.batch import Batch, StepResult
from ropeway.engine.cache.transfers import Transfers
from ropeway.engine.job import Job
from ropeway.engine.speculation.draft import Draft


@dataclass(slots=True, eq=False)
class Tick:
    """The scheduler's plan for one forward pass."""

    planned_at_s: float
    batch: Batch = field(default_factory=Batch)
    jobs: list[Job] = field(default_factory=list)
    """One for each of the batch's segments."""
    transfers: Transfers | None = None
    """A tick may have these and no segments."""
    runs_singly: bool = False
    """Each segment is a step of its own, so that a failure shows whose it is."""
    drafts: dict[int, Draft] = field(default_factory=dict)
    """By index of segment, for those that have a grammar or may be guessed for."""
    passed_over: list[Job] = field(default_factory=list)
    """Running jobs whose prefill got no share of this tick."""
    was_cut: bool = False
    """Some segments were taken out as it was run, since their grammars' masks were not ready."""
    decode_units: float = 0.0
    prefill_units: float = 0.0

    def leave_out(self, indices: set[int]) -> None:
        segments = self.batch.segments
        self.was_cut = True
        kept = [index for index in range(len(self.jobs)) if index not in indices]
        self.drafts = {new: self.drafts[old] for new, old in enumerate(kept) if old in self.drafts}
        self.jobs = [self.jobs[index] for index in kept]
        segments[:] = [segments[index] for index in kept]


class TickOutcome(NamedTuple):
    """The tokens and the errors that running a tick gave."""

    result: StepResult
    """Has no entries for the segments that failed."""
    failures: dict[int, Exception]
    """By index of segment."""
    was_retried: bool = False
