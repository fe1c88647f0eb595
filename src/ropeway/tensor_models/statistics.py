"""The counters behind a model's statistics and its `nv_inference_*` metrics."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from ropeway.core.errors import (
    AdmissionTimeoutError,
    BackpressureError,
    ExecutionError,
    RequestAbortedError,
    RopewayError,
)
from ropeway.tensor_models.errors import ReportedError

FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
_REASON_OF: dict[type, str] = {
    AdmissionTimeoutError: "REJECTED",
    BackpressureError: "REJECTED",
    RequestAbortedError: "CANCELED",
    ExecutionError: "BACKEND",
    ReportedError: "BACKEND",
}


@dataclass(slots=True)
class Timing:
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds

    def as_json(self) -> dict[str, int]:
        return {"count": self.count, "ns": round(self.seconds * 1e9)}


class Statistics:
    """A model's counts and times. An execution is timed whole, with no input or output phase."""

    def __init__(self) -> None:
        self.success = Timing()
        self.failure = Timing()
        self.failure_reasons = Counter[str]()
        self.queue_s = 0.0
        self.compute_s = 0.0
        self.inference_count = 0
        self.executions = defaultdict[int, Timing](Timing)
        """By batch size, padding included."""
        self._last_inference_s: float | None = None

    @property
    def execution_count(self) -> int:
        return sum(timing.count for timing in self.executions.values())

    def add_success(self, rows: int, arrived_s: float, started_s: float, now: float) -> None:
        self.success.add(now - arrived_s)
        self.queue_s += started_s - arrived_s
        self.compute_s += now - started_s
        self.inference_count += rows
        self._last_inference_s = now

    def add_failure(self, error: RopewayError, seconds: float) -> None:
        self.failure.add(seconds)
        self.failure_reasons[_REASON_OF.get(type(error), "OTHER")] += 1

    def as_json(self) -> dict[str, Any]:
        count = self.success.count
        last_s = self._last_inference_s
        epoch_s = 0.0 if last_s is None else time.time() - (time.monotonic() - last_s)
        return {
            "last_inference": round(epoch_s * 1e3),
            "inference_count": self.inference_count,
            "execution_count": self.execution_count,
            "inference_stats": {
                "success": self.success.as_json(),
                "fail": self.failure.as_json(),
                "queue": Timing(count, self.queue_s).as_json(),
                **_compute_phases(Timing(count, self.compute_s)),
                "cache_hit": Timing().as_json(),
                "cache_miss": Timing().as_json(),
            },
            "batch_stats": [
                {"batch_size": size, **_compute_phases(timing)}
                for size, timing in sorted(self.executions.items())
            ],
            "memory_usage": [],
            "response_stats": {},
        }


def _compute_phases(timing: Timing) -> dict[str, dict[str, int]]:
    untimed = Timing(timing.count).as_json()
    return {"compute_input": untimed, "compute_infer": timing.as_json(), "compute_output": untimed}
