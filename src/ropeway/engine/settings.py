"""The engine's settings. Each is a keyword, and a flag and a variable of `ropeway serve`."""

import os
from dataclasses import dataclass
from typing import Annotated

from ropeway.core.options import Option, Options
from ropeway.models.loading.options import LoadOptions


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Options):
    """How an engine schedules requests, whatever its model."""

    max_in_flight: Annotated[int, Option("Most requests running at once.", least=1)] = 16
    max_decode_batch: Annotated[
        int | None,
        Option("Most requests in one decode step. The others take turns.", least=1, unset="all"),
    ] = None
    prefill_token_budget: Annotated[
        int | None,
        Option(
            "Most new prompt tokens in one tick. 0 is no cap.",
            least=0,
            unset="chosen to keep streams flowing",
        ),
    ] = None
    max_queue_size: Annotated[
        int, Option("Most requests waiting. Beyond it, clients get 429.", least=1)
    ] = 1024
    admission_timeout_ms: Annotated[
        float, Option("Longest wait in the queue before a 503. 0 or less is never.")
    ] = 120_000
    admit_coalesce_ms: Annotated[
        float, Option("After idling, wait this long for a burst to gather. 0 is off.", least=0)
    ] = 0
    priority_aging_ms: Annotated[
        float, Option("The wait that raises a request one class, up to high. 0 is off.", least=0)
    ] = 30_000
    step_timeout_ms: Annotated[
        float, Option("A step that runs longer is stuck, and fails health. 0 is never.", least=0)
    ] = 300_000
    prefix_cache: Annotated[bool, Option("Reuse the KV pages of prompts that begin alike.")] = True
    max_speculative_concurrency: Annotated[
        int | None,
        Option(
            "With more speculative requests than this in a tick, speculation pauses.",
            least=1,
            unset="no limit, but 8 for ngram on a GPU",
        ),
    ] = None
    state_dir: Annotated[
        str | os.PathLike[str] | None,
        Option("Keep cached prompts, stored responses and sequences here, over restarts."),
    ] = None
    state_dir_size: Annotated[
        int | None,
        Option("The most that the state directory may hold.", least=1, unset="10GiB", is_size=True),
    ] = None

    @property
    def decode_limit(self) -> int:
        """`max_decode_batch`, which is at most, and by default, `max_in_flight`."""
        return min(self.max_decode_batch or self.max_in_flight, self.max_in_flight)

    @property
    def speculative_limit(self) -> int:
        """`max_speculative_concurrency`, which is by default `max_in_flight`."""
        return self.max_speculative_concurrency or self.max_in_flight


@dataclass(frozen=True)
class ModelSettings(EngineSettings, LoadOptions):
    """A model and all that it is run with: `InferenceEngine.from_pretrained(**vars(settings))`."""

    model: str | os.PathLike[str]

    @property
    def name(self) -> str:
        """The model as it was given."""
        return os.fspath(self.model)
