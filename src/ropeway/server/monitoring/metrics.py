"""Engines and the registry as Prometheus metrics. Nothing is computed until a scrape."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ropeway.core.priority import Priority
from ropeway.engine.telemetry.histogram import BOUNDS_S, Histogram

if TYPE_CHECKING:  # Every server's first scrape imports this module.
    from ropeway.engine.engine import InferenceEngine
    from ropeway.serving.registry import ModelRegistry

_BUCKET_NAMES = (*map(str, BOUNDS_S), "+Inf")


class EngineCollector(Collector):
    """One engine's metrics, labelled with its model's name."""

    def __init__(self, engine: "InferenceEngine", model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        engine, stats = self._engine, self._engine.stats
        gauge = partial(self._single, GaugeMetricFamily)
        counter = partial(self._single, CounterMetricFamily)
        requests = CounterMetricFamily(
            "ropeway_requests", "Requests that have ended.", labels=["model", "outcome"]
        )
        for outcome, count in stats.requests_by_outcome.items():
            requests.add_metric([self._model_name, outcome], count)
        yield requests
        yield gauge("requests_waiting", "Requests in the queue.", engine.queue_size)
        yield gauge("requests_running", "Requests in flight.", engine.in_flight)
        yield gauge("requests_decoding", "Decoded in the last tick.", engine.active_decode_count)
        yield counter("prompt_tokens", "Prompt tokens of admitted requests.", stats.prompt_tokens)
        yield counter("generated_tokens", "Tokens generated.", stats.generated_tokens)
        yield counter("drafted_tokens", "Tokens guessed by speculation.", stats.drafted_tokens)
        yield counter("accepted_tokens", "Guessed tokens that were right.", stats.accepted_tokens)
        yield counter("preemptions", "Running requests sent back to the queue.", stats.preemptions)
        yield counter("ticks", "Forward passes.", stats.ticks)
        yield counter("queue_wait_seconds", "Time spent queued.", stats.queue_wait_ms / 1000)
        yield counter("prefill_seconds", "Time spent on prompts.", stats.prefill_ms / 1000)
        yield counter("decode_seconds", "Time spent generating.", stats.decode_ms / 1000)
        if pool := engine.kv_cache_pool:
            yield gauge("kv_pages", "Pages in the KV pool.", pool.total_pages)
            yield gauge("kv_pages_used", "Pages held by running requests.", pool.used_pages)
            yield gauge("kv_pages_cached", "Free pages that are matchable.", pool.cached_pages)
            yield gauge("kv_pages_retained", "Cached pages evicted last.", pool.retained_pages)
            yield counter("kv_pages_evicted", "Matchable pages reused.", pool.evicted_pages)
            yield counter("prefix_query_tokens", "Tokens looked up.", pool.prefix_query_tokens)
            yield counter("prefix_hit_tokens", "Tokens found cached.", pool.prefix_hit_tokens)
            yield counter("prefix_disk_hit_tokens", "Those found on disk.", pool.disk_hit_tokens)
            yield gauge("state_slots_used", "Recurrent states in use.", pool.used_state_slots)
            yield gauge("state_snapshots", "Recurrent states that are matchable.", pool.snapshots)
        yield from self._activity_metrics()

    def _activity_metrics(self) -> Iterator[Metric]:
        activity = self._engine.activity
        depth = GaugeMetricFamily(
            "ropeway_queue_depth", "Requests waiting or preempted.", labels=["model", "priority"]
        )
        for priority, count in activity.queued_by_priority.items():
            depth.add_metric([self._model_name, priority.name.lower()], count)
        yield depth
        yield self._by_priority("time_to_admission", "The first wait.", activity.queue_wait)
        yield self._by_priority("time_to_first_token", "Wait and prefill.", activity.first_token)
        gaps = HistogramMetricFamily(
            "ropeway_inter_token_seconds", "From a token to its choice's next.", labels=["model"]
        )
        _add(gaps, [self._model_name], activity.token_gap)
        yield gaps

    def _by_priority(
        self, name: str, description: str, histograms: Mapping[Priority, Histogram]
    ) -> Metric:
        metric = HistogramMetricFamily(
            f"ropeway_{name}_seconds", description, labels=["model", "priority"]
        )
        for priority, histogram in histograms.items():
            _add(metric, [self._model_name, priority.name.lower()], histogram)
        return metric

    def _single(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        text: str,
        value: float,
    ) -> Metric:
        metric = kind(f"ropeway_{name}", text, labels=["model"])
        metric.add_metric([self._model_name], value)
        return metric


class RegistryCollector(Collector):
    """Which models are loaded or awaited. Unlike an engine's metrics, these outlast an unload."""

    def __init__(self, registry: "ModelRegistry") -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        gauge = partial(GaugeMetricFamily, labels=["model"])
        loaded = gauge("ropeway_model_loaded", "Whether it is loaded.")
        memory = gauge("ropeway_model_memory_bytes", "Its weights, and a pool of a given size.")
        waiting = gauge("ropeway_model_requests_waiting", "Requests that wait for it to load.")
        loads = CounterMetricFamily("ropeway_model_loads", "Loads.", labels=["model", "outcome"])
        for name, record in self._registry.records.items():
            loaded.add_metric([name], int(record.running is not None))
            memory.add_metric([name], record.running.memory_bytes if record.running else 0)
            waiting.add_metric([name], self._registry.waiting_count(record.spec))
            for outcome in ("loaded", "failed"):
                loads.add_metric([name, outcome], record.load_counts[outcome])
        yield from (loaded, memory, waiting, loads)


def merged(metrics: Iterable[tuple[Metric, dict[str, str]]]) -> Iterator[Metric]:
    """One family for each name, as Prometheus requires. Each metric comes with labels to add."""
    families: dict[str, Metric] = {}
    for metric, labels in metrics:
        if metric.name not in families:
            families[metric.name] = Metric(metric.name, metric.documentation, metric.type)
        for sample in metric.samples:
            families[metric.name].add_sample(sample.name, sample.labels | labels, sample.value)
    return iter(families.values())


def _add(metric: HistogramMetricFamily, labels: list[str], histogram: Histogram) -> None:
    buckets = list(zip(_BUCKET_NAMES, accumulate(histogram.counts), strict=True))
    metric.add_metric(labels, buckets, histogram.sum_s)
