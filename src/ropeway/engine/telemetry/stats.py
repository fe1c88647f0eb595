"""The engine's counters and gauges."""

from dataclasses import dataclass, field

from ropeway.core import errors
from ropeway.core.results import GenerationResult

_OUTCOME_OF_ERROR: dict[type[errors.RopewayError], str] = {
    errors.RequestAbortedError: "aborted",
    errors.BackpressureError: "rejected",
    errors.AdmissionTimeoutError: "timed_out",
    errors.EngineClosedError: "closed",
}
OUTCOMES = ("stop", "length", *_OUTCOME_OF_ERROR.values(), "failed")


def outcome_of(ending: GenerationResult | errors.RopewayError) -> str:
    if isinstance(ending, errors.RopewayError):
        return _OUTCOME_OF_ERROR.get(type(ending), "failed")
    return ending.finish_reason


@dataclass(slots=True)
class EngineStats:
    """Totals since the engine started."""

    requests_by_outcome: dict[str, int] = field(default_factory=lambda: dict.fromkeys(OUTCOMES, 0))
    prompt_tokens: int = 0
    """Of the requests that were admitted, cached tokens included."""
    generated_tokens: int = 0
    drafted_tokens: int = 0
    """Guesses that the model checked. Tokens that a grammar forced are not among them."""
    accepted_tokens: int = 0
    preemptions: int = 0
    ticks: int = 0
    queue_wait_ms: float = 0.0
    prefill_ms: float = 0.0
    decode_ms: float = 0.0


@dataclass(frozen=True, slots=True)
class KVCacheStats:
    """The KV pool at one moment."""

    page_tokens: int
    total_pages: int
    used_pages: int
    """Held by running requests."""
    cached_pages: int
    """Free, but still matchable until they are reused."""
    retained_pages: int
    """Those of the cached pages that are evicted last."""
    prefix_query_tokens: int
    """Prompt tokens looked up in the prefix cache so far."""
    prefix_hit_tokens: int
    disk_hit_tokens: int
    """Those of the hits that came from the state directory."""
    evicted_pages: int
    used_state_slots: int
    snapshots: int
    """Of recurrent state, in the slots that no running request holds."""

    @property
    def free_pages(self) -> int:
        return self.total_pages - self.used_pages

    @property
    def usage(self) -> float:
        """The share of the pool in use, from 0 to 1."""
        return self.used_pages / self.total_pages
