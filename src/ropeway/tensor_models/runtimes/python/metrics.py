"""`MetricFamily` and `Metric`, as a model sees them. The server keeps the values."""

from collections.abc import Mapping, Sequence
from math import inf

from ropeway.tensor_models.runtimes.python.link import ServerLink, TritonModelException


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        if kind not in (self.COUNTER, self.GAUGE, self.HISTOGRAM):
            raise TypeError("`kind` must be MetricFamily.COUNTER, GAUGE or HISTOGRAM")
        self._name, self._description, self._kind = str(name), str(description), kind

    def Metric(  # noqa: N802
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> "Metric":
        if (buckets is None) == (self._kind == self.HISTOGRAM):
            raise TritonModelException("A histogram needs `buckets`, and no other metric has them.")
        bounds = [] if buckets is None else [float(bound) for bound in buckets if bound != inf]
        if bounds != sorted(set(bounds)):
            raise TritonModelException("`buckets` must be in increasing order.")
        pairs = tuple(sorted((str(label), str(text)) for label, text in (labels or {}).items()))
        _ask("declare_metric", self._name, pairs, self._kind, self._description, bounds)
        return Metric(self._kind, (self._name, pairs))


class Metric:
    def __init__(self, kind: str, key: tuple[object, ...]) -> None:
        self._kind = kind
        self._key = key

    def increment(self, value: float) -> None:
        if self._kind == MetricFamily.COUNTER and value < 0:
            raise TritonModelException("A counter cannot be incremented by a negative value.")
        self._update("increment", value, MetricFamily.COUNTER, MetricFamily.GAUGE)

    def set(self, value: float) -> None:
        self._update("set", value, MetricFamily.GAUGE)

    def observe(self, value: float) -> None:
        self._update("observe", value, MetricFamily.HISTOGRAM)

    def value(self) -> float:
        if self._kind == MetricFamily.HISTOGRAM:
            raise TritonModelException("A histogram does not support `value`.")
        return _ask("read_metric", *self._key)["value"]

    def _update(self, operation: str, value: float, *kinds: str) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"A {self._kind} does not support `{operation}`.")
        ServerLink.current.send("update_metric", *self._key, operation, float(value))


def _ask(kind: str, *details: object) -> dict[str, float]:
    _, _, error, _, parameters = next(ServerLink.current.ask(kind, *details))
    if error:
        raise TritonModelException(error[0])
    return parameters or {}
