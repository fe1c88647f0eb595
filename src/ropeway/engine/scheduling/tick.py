"""One planned batch, and what running it gave."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ropeway.compute.batch import Batch, Segment, StepResult
from ropeway.engine.cache.transfers import Holding, Transfers
from ropeway.engine.job import Job
from ropeway.engine.speculation.draft import Draft


@dataclass(slots=True, eq=False)
class Tick:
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
    left_out: list[tuple[Job, Segment]] = field(default_factory=list)
    """Taken out of the batch as it was run, since their grammars' masks were not ready."""
    pages_filling: set[bytes] = field(default_factory=set)
    """Hashes of pages that other jobs should wait for, and not compute too."""
    releases: list[Holding] = field(default_factory=list)
    """Given up while this batch may still use them."""
    decode_units: float = 0.0
    prefill_units: float = 0.0

    def leave_out(self, indices: set[int]) -> None:
        segments = self.batch.segments
        self.left_out = [(self.jobs[index], segments[index]) for index in indices]
        kept = [index for index in range(len(self.jobs)) if index not in indices]
        self.drafts = {new: self.drafts[old] for new, old in enumerate(kept) if old in self.drafts}
        self.jobs = [self.jobs[index] for index in kept]
        segments[:] = [segments[index] for index in kept]


class TickOutcome(NamedTuple):
    result: StepResult
    """Has no entries for the segments that failed."""
    failures: dict[int, Exception]
    """By index of segment."""
    was_retried: bool = False
