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
from ropeway.tensor_models.request import Request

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
    """A count, and the time that it took. An execution's input and output times come on top."""

    count: int = 0
    seconds: float = 0.0
    input_s: float = 0.0
    output_s: float = 0.0

    def add(self, seconds: float, input_s: float = 0, output_s: float = 0, count: int = 1) -> None:
        self.count += count
        self.seconds += seconds
        self.input_s += input_s
        self.output_s += output_s

    def as_json(self) -> dict[str, int]:
        return {"count": self.count, "ns": round(self.seconds * 1e9)}


class Statistics:
    """A model's counts and times. As in Triton, a request is charged its whole batch's phases."""

    def __init__(self) -> None:
        self.success = Timing()
        self.failure = Timing()
        self.failure_reasons = Counter[str]()
        self.queue_s = 0.0
        self.compute = Timing()
        self.inference_count = 0
        self.executions = defaultdict[int, Timing](Timing)
        """By batch size, padding included."""
        self._last_inference_s: float | None = None

    @property
    def execution_count(self) -> int:
        return sum(timing.count for timing in self.executions.values())

    def add_success(self, request: Request, now: float) -> None:
        # One that is answered while it runs, or runs many times, has no one execution to go by.
        request.phases = request.phases or (now - request.started_s, 0.0, 0.0)
        self.success.add(now - request.arrived_s)
        self.queue_s += request.started_s - request.arrived_s
        self.compute.add(*request.phases)
        self.inference_count += request.rows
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
                **_compute_phases(self.compute),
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
    return {
        "compute_input": Timing(timing.count, timing.input_s).as_json(),
        "compute_infer": timing.as_json(),
        "compute_output": Timing(timing.count, timing.output_s).as_json(),
    }
