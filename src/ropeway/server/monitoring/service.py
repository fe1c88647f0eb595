"""What the engines of this process add to the server, besides their backends."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from ropeway.server.monitoring.engines import LocalEngines
from ropeway.server.monitoring.timeline import timeline
from ropeway.server.service import Service
from ropeway.serving.registry import ModelRegistry

if TYPE_CHECKING:
    from prometheus_client.core import Metric


class _Collector:
    """The metrics of a registry and its engines. Their module waits for the first scrape."""

    def __init__(self, registry: ModelRegistry, engines: LocalEngines) -> None:
        self._registry = registry
        self._engines = engines

    def collect(self) -> "Iterator[Metric]":
        from ropeway.server.monitoring.metrics import EngineCollector, RegistryCollector, merged

        yield from RegistryCollector(self._registry).collect()
        engines = list(self._engines.by_name.items())
        collectors = [EngineCollector(engine, name) for name, engine in engines]
        yield from merged((metric, {}) for each in collectors for metric in each.collect())


def engine_monitor(registry: ModelRegistry, engines: LocalEngines) -> Service:
    """The metrics and dashboard lanes of a registry whose models `engines` runs."""
    return Service(
        collectors=[_Collector(registry, engines)],
        timeline=partial(timeline, registry, engines.by_name),
    )
