"""One planned batch, and how it is run so that one bad request harms no other."""

import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ropeway.compute.batch import Batch, StepResult
from ropeway.compute.step_executor import StepExecutor
from ropeway.generation.job import Job

logger = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Tick:
    planned_at_s: float
    batch: Batch = field(default_factory=Batch)
    jobs: list[Job] = field(default_factory=list)
    """One for each of the batch's segments."""
    passed_over: list[Job] = field(default_factory=list)
    """Running jobs whose prefill got no share of this tick."""
    pages_filling: set[bytes] = field(default_factory=set)
    """The hash of the first page that each prefill segment works on."""
    releases: list[list[int]] = field(default_factory=list)
    """Pages given up while this batch may still use them."""
    decode_units: float = 0.0
    prefill_units: float = 0.0


class TickOutcome(NamedTuple):
    result: StepResult
    """Has no entries for the segments that failed."""
    failures: dict[int, Exception]
    """By index of segment."""
    was_retried: bool = False


def run_tick(executor: StepExecutor[Any], tick: Tick) -> TickOutcome:
    try:
        return TickOutcome(executor.step(tick.batch), {})
    except Exception:
        logger.exception("A step failed; retrying its %d requests singly", len(tick.jobs))
    # No segment reads what another of its batch writes, so each can run without the rest.
    outcome = TickOutcome(StepResult([], [], []), {}, was_retried=True)
    for index, segment in enumerate(tick.batch.segments):
        try:
            alone = executor.step(Batch([segment]))
        except Exception as error:
            outcome.failures[index] = error
        else:
            outcome.result.token_ids.extend(alone.token_ids)
            outcome.result.logprobs.extend(alone.logprobs)
            outcome.result.top_logprobs.extend(alone.top_logprobs)
    return outcome
