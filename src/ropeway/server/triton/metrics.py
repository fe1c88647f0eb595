"""Triton's `nv_inference_*` metrics, and our own for slots. Nothing is computed until a scrape."""

from collections.abc import Callable, Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ropeway.tensor_models.model import Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.statistics import FAILURE_REASONS, Statistics

_COUNTS: dict[str, tuple[str, Callable[[Statistics], float]]] = {
    "request_success": ("Requests that succeeded.", lambda s: s.success.count),
    "count": ("Rows inferred, padding excluded.", lambda s: s.inference_count),
    "exec_count": ("Batches executed.", lambda s: s.execution_count),
    "request_duration_us": ("Time from arrival to answer.", lambda s: s.success.seconds * 1e6),
    "queue_duration_us": ("Time spent queued.", lambda s: s.queue_s * 1e6),
    "compute_input_duration_us": ("Time spent on inputs.", lambda s: s.compute.input_s * 1e6),
    "compute_infer_duration_us": ("Time spent in the model.", lambda s: s.compute.seconds * 1e6),
    "compute_output_duration_us": ("Time spent on outputs.", lambda s: s.compute.output_s * 1e6),
}
_SEQUENCES = {
    "slots": ("Sequence slots, over all instances.", "gauge"),
    "slots_used": ("Slots that a sequence holds.", "gauge"),
    "backlog": ("Sequences waiting for a slot.", "gauge"),
    "open": ("Sequences in memory.", "gauge"),
    "parked": ("Sequences in the state directory.", "gauge"),
    "expired": ("Sequences ended for being idle.", "counter"),
}


class RepositoryCollector(Collector):
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def collect(self) -> Iterator[Metric]:
        models = list(self._repository.models())
        # Untyped, since prometheus_client would add `_total` to a counter's name, and dashboards
        # know Triton's without it.
        for name, (description, read) in _COUNTS.items():
            metric = Metric(f"nv_inference_{name}", description, "unknown")
            for model in models:
                metric.add_sample(metric.name, _labels(model), round(read(model.statistics)))
            yield metric
        failures = Metric("nv_inference_request_failure", "Requests that failed.", "unknown")
        pending = Metric("nv_inference_pending_request_count", "Requests not yet run.", "gauge")
        for model in models:
            for reason in FAILURE_REASONS:
                count = model.statistics.failure_reasons[reason]
                failures.add_sample(failures.name, _labels(model) | {"reason": reason}, count)
            waiting = sum(not request.started_s for request in model.open_requests)
            pending.add_sample(pending.name, _labels(model), waiting)
        yield from (failures, pending)
        yield from _sequence_metrics(models)
        yield from self._repository.custom_metrics.collect()


def _sequence_metrics(models: list[Model]) -> Iterator[Metric]:
    counts = {model: model.sequence_counts() for model in models}
    for name, (description, kind) in _SEQUENCES.items():
        metric = Metric(f"ropeway_sequence_{name}", description, kind)
        sample_name = f"{metric.name}_total" if kind == "counter" else metric.name
        for model in models:
            if name in counts[model]:
                metric.add_sample(sample_name, _labels(model), counts[model][name])
        yield metric


def _labels(model: Model) -> dict[str, str]:
    return {"model": model.name, "version": model.version}
