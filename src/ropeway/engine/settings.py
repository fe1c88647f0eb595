"""The engine's settings, their defaults and their limits."""

import math
import os
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TypedDict

DEFAULT_SPECULATION = "ngram"


class EngineOptions(TypedDict, total=False):
    """The keyword arguments that become `EngineSettings`."""

    max_decode_batch: int | None
    prefill_token_budget: int | None
    max_queue_size: int
    admission_timeout_ms: float
    admit_coalesce_ms: float
    priority_aging_ms: float
    prefix_cache: bool
    max_speculative_concurrency: int | None
    step_timeout_ms: float
    state_dir: str | os.PathLike[str] | None
    state_dir_size: int | None


@dataclass(frozen=True)
class EngineSettings:
    """See `InferenceEngine` for what each means."""

    max_in_flight: int = 16
    max_decode_batch: int | None = None
    prefill_token_budget: int | None = None
    max_queue_size: int = 1024
    admission_timeout_ms: float = 120_000
    admit_coalesce_ms: float = 0
    priority_aging_ms: float = 30_000
    prefix_cache: bool = True
    max_speculative_concurrency: int | None = None
    step_timeout_ms: float = 300_000
    state_dir: str | os.PathLike[str] | None = None
    state_dir_size: int | None = None

    def __post_init__(self) -> None:
        self._require("max_in_flight", Integral, least=1)
        self._require("max_queue_size", Integral, least=1)
        self._require("admission_timeout_ms", Real)
        self._require("admit_coalesce_ms", Real, least=0)
        self._require("priority_aging_ms", Real, least=0)
        self._require("step_timeout_ms", Real, least=0)
        for name in ("max_decode_batch", "max_speculative_concurrency", "state_dir_size"):
            if getattr(self, name) is not None:
                self._require(name, Integral, least=1)
        if self.state_dir == "" or not isinstance(self.state_dir, str | os.PathLike | None):
            raise ValueError(f"state_dir must be a path, not {self.state_dir!r}.")
        if self.prefill_token_budget is not None:
            self._require("prefill_token_budget", Integral, least=0)

    @property
    def decode_limit(self) -> int:
        """`max_decode_batch`, which is at most, and by default, `max_in_flight`."""
        return min(self.max_decode_batch or self.max_in_flight, self.max_in_flight)

    @property
    def speculative_limit(self) -> int:
        """`max_speculative_concurrency`, which is by default `max_in_flight`."""
        return self.max_speculative_concurrency or self.max_in_flight

    def _require(self, name: str, kind: type, least: float = -math.inf) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, kind) or not least <= value:  # type: ignore[operator]
            expected = "an integer" if kind is Integral else "a number"
            limit = f", {least} or more" if least > -math.inf else ""
            raise ValueError(f"{name} must be {expected}{limit}, not {value!r}.")
