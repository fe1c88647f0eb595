"""The metrics that Python models declare. Models that use one name and labels share a series."""

import asyncio
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from math import inf
from typing import Any, TypeAlias

from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

from ropeway.core.errors import InvalidRequestError

Labels: TypeAlias = tuple[tuple[str, str], ...]

_NAME = re.compile(r"(?!__)[a-zA-Z_:][\w:]*", re.ASCII)
_SERVER_PREFIXES = ("ropeway_", "nv_inference_")


@dataclass(slots=True)
class _Series:
    buckets: list[float]
    counts: list[int]
    value: float = 0.0
    """Of a histogram, the sum."""
    owners: set[asyncio.Future[Any]] = field(default_factory=set)


@dataclass(slots=True)
class _Family:
    kind: str
    description: str
    series: dict[Labels, _Series] = field(default_factory=dict)


class CustomMetrics:
    """Every model's custom metrics. A series lasts while a process that declared it does."""

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}

    def declare(
        self,
        exited: asyncio.Future[Any],
        name: str,
        labels: Labels,
        kind: str,
        description: str,
        buckets: list[float],
    ) -> None:
        """Add a series, or join it, until the process has `exited`."""
        if name.startswith(_SERVER_PREFIXES):
            raise InvalidRequestError(f"metric '{name}' has a prefix of the server's own")
        if not _NAME.fullmatch(name):
            raise InvalidRequestError(f"'{name}' is not a valid metric name")
        for label, _ in labels:
            if not _NAME.fullmatch(label) or ":" in label or (label, kind) == ("le", "histogram"):
                raise InvalidRequestError(f"'{label}' is not a valid label name for a {kind}")
        family = self._families.setdefault(name, _Family(kind, description))
        if family.kind != kind:
            raise InvalidRequestError(f"metric '{name}' is already a {family.kind}")
        series = family.series.setdefault(labels, _Series(buckets, [0] * (len(buckets) + 1)))
        if exited not in series.owners:
            series.owners.add(exited)
            exited.add_done_callback(partial(self._release, name, labels))

    def update(self, name: str, labels: Labels, operation: str, value: float) -> None:
        series = self._families[name].series[labels]
        series.value = value if operation == "set" else series.value + value
        if operation == "observe":
            series.counts[bisect_left(series.buckets, value)] += 1

    def value(self, name: str, labels: Labels) -> float:
        return self._families[name].series[labels].value

    def collect(self) -> Iterator[Metric]:
        for name, family in list(self._families.items()):
            if family.kind != "counter":
                metric = Metric(name, family.description, family.kind)
            elif name.endswith("_total"):
                metric = Metric(name.removesuffix("_total"), family.description, "counter")
            else:  # As a counter, prometheus_client would rename it.
                metric = Metric(name, family.description, "unknown")
            for labels, series in list(family.series.items()):
                if family.kind == "histogram":
                    _add_histogram(metric, dict(labels), series)
                else:
                    metric.add_sample(name, dict(labels), series.value)
            yield metric

    def _release(self, name: str, labels: Labels, exited: asyncio.Future[Any]) -> None:
        series = self._families[name].series
        series[labels].owners.remove(exited)
        if not series[labels].owners:
            del series[labels]
        if not series:
            del self._families[name]


def _add_histogram(metric: Metric, labels: dict[str, str], series: _Series) -> None:
    for bound, count in zip((*series.buckets, inf), accumulate(series.counts), strict=True):
        le = floatToGoString(bound)  # type: ignore[no-untyped-call]
        metric.add_sample(f"{metric.name}_bucket", labels | {"le": le}, count)
    metric.add_sample(f"{metric.name}_count", labels, sum(series.counts))
    metric.add_sample(f"{metric.name}_sum", labels, series.value)
