"""The scheduler's state for one choice of a request: its pages, and how far it is computed."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ropeway.compute.batch import NO_ADAPTER, NO_SLOT, SAMPLE, Segment
from ropeway.core.priority import PriorityRequest
from ropeway.engine.output import OutputProcessor

if TYPE_CHECKING:
    from ropeway.text.grammar.matcher import Masks

_SAMPLE_ONLY = (SAMPLE,)


@dataclass(eq=False, slots=True)
class RequestState(PriorityRequest[OutputProcessor]):
    """One choice of a request, waiting or running. `work` has its tokens.

    Prefill and decode are not phases: it owes the tokens that it knows, less those computed.
    """

    is_running: bool = False
    aged_class: int = 0
    has_preempted: bool = False
    """It waits for pages that its victims have yet to give back."""
    computed: int = 0
    """Positions below this are in the KV cache, as of the last commit."""
    ever_computed: int = 0
    """The most that `computed` had reached when the request was last preempted."""
    last_turn: int = 0
    """Greater for the request that was put in a batch more recently."""
    page_ids: list[int] = field(default_factory=list)
    """Replaced, never emptied, when it stops running: a batch under way may still read the list."""
    capacity: int = 0
    """Positions below this have their pages, or have had them."""
    page_hashes: list[bytes] = field(default_factory=list)
    is_long: bool = False
    """Its text is past the model's short context, so all of it takes LongRoPE's long factors."""
    slot: int = NO_SLOT
    checkpoints: set[int] = field(default_factory=set)
    """Lengths, in pages, at which its recurrent state is worth a lasting snapshot."""
    rolling_snapshot: bytes = b""
    """The key of the snapshot that its next one replaces."""
    retry_until: int = 0
    """A failed batch ruined its recurrent state here. Until it is back, it may not fail again."""
    is_loading: bool = False
    """Its prefix is being read from disk, so it is admitted but left out of batches."""
    masks: "Future[Masks] | None" = None
    """Its grammar's next masks, if a tick has gone on without them."""
    has_slow_grammar: bool = False

    @property
    def awaits_masks(self) -> bool:
        return self.masks is not None and not self.masks.done()

    @property
    def awaits_inputs(self) -> bool:
        return self.work.inserts is not None and self.work.inserts.is_waiting

    @property
    def owed(self) -> int:
        return len(self.work.token_ids) - self.computed

    @property
    def is_decoding(self) -> bool:
        """Whether all that it owes is the token it sampled last."""
        work = self.work
        return work.completion_tokens > 0 and len(work.token_ids) - 1 == self.computed

    def place(self) -> tuple[int, int]:
        """Sorts the most urgent, oldest request first."""
        return -self.aged_class, self.arrival

    def fork(self, index: int) -> "RequestState":
        """Another choice of this request, whose prompt has just been computed."""
        other = RequestState(self.priority, self.arrival + index, self.work.fork(), self.channel)
        other.waited_s, other.ever_computed = self.waited_s, self.work.prompt_length
        other.page_hashes, other.is_long = self.page_hashes.copy(), self.is_long
        return other

    def next_segment(self, token_count: int) -> Segment:
        """The segment that computes the next `token_count` of the tokens owed."""
        work = self.work
        token_ids = work.token_ids
        start, end = self.computed, self.computed + token_count
        targets: tuple[int, ...] = _SAMPLE_ONLY if end == len(token_ids) else ()
        closing = work.closing_mask if targets else None
        if (unscored := work.first_unscored_position) is not None:
            targets = (*token_ids[max(start, unscored) + 1 : end + 1], *targets)
        history = token_ids[:end] if work.sampling.needs_history else ()
        inserts, rotary_lag = work.inserts.of_segment(start, end) if work.inserts else ((), 0)
        return Segment(
            token_ids[start:end],
            start,
            self.page_ids,
            targets,
            work.sampling,
            history,
            () if closing is None else [*[None] * (len(targets) - 1), closing],
            self.slot,
            self.is_long,
            (),
            work.adapter.number if work.adapter else NO_ADAPTER,
            inserts,
            rotary_lag,
        )
