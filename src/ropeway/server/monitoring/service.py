"""What the engines of this process add to the server, besides their backends."""

from functools import partial

from ropeway.server.monitoring.engines import LocalEngines
from ropeway.server.monitoring.metrics import RegistryCollector
from ropeway.server.monitoring.timeline import timeline
from ropeway.server.service import Service
from ropeway.serving.registry import ModelRegistry


def engine_monitor(registry: ModelRegistry, engines: LocalEngines) -> Service:
    """The metrics and dashboard lanes of a registry whose models `engines` runs."""
    return Service(
        collectors=[RegistryCollector(registry), engines],
        timeline=partial(timeline, registry, engines.by_name),
    )
