"""What the clients and the server each say happened."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Ledger:
    """The clients' side. Each kind of request counts under "sent", and then under one ending."""

    generation: Counter[str] = field(default_factory=Counter)
    tensor: Counter[str] = field(default_factory=Counter)
    malformed: Counter[str] = field(default_factory=Counter)
    tokens_by_id: dict[str, int] = field(default_factory=dict)
    """Of the generation requests that were answered in full."""
    probe_texts: Counter[str] = field(default_factory=Counter)
    surprises: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Sample:
    at_s: float
    metrics: Counter[str]
    """Summed over labels, and by outcome as `name:outcome`."""
    memory_mb: float


@dataclass
class Record:
    ledger: Ledger
    peak_tokens_per_s: float
    overload: list[Sample]
    before: Sample
    after: Sample
    """Both taken while no client was connected."""
    request_lines: list[dict[str, Any]]
    error_lines: list[str]
    exit_status: int


def per_second(samples: list[Sample], name: str = "ropeway_generated_tokens_total") -> float:
    first, last = samples[0], samples[-1]
    return (last.metrics[name] - first.metrics[name]) / (last.at_s - first.at_s)
