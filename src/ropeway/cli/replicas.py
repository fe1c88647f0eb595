"""The flags of `ropeway serve` that run it on Ray."""

from importlib.util import find_spec
from typing import Annotated

from typer import BadParameter, Option

from ropeway.cluster.scale import Scale
from ropeway.core.errors import RopewayError
from ropeway.server.settings import ServerSettings
from ropeway.server.startup import run_server

Replicas = Annotated[
    int | None,
    Option(min=1, help="Run this many copies on Ray Serve, behind this one address."),
]
MaxReplicas = Annotated[
    int | None, Option(min=1, help="Let Ray add replicas, up to this many, while requests wait.")
]
RayAddress = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT|auto",
        help="The Ray cluster, of which this machine is a node.",
        show_default="start one on this machine",
    ),
]


def read_scale(replicas: int | None, most: int | None, ray_address: str | None) -> Scale | None:
    if not (replicas or most or ray_address):
        return None
    replicas = replicas or 1
    if most and most < replicas:
        raise BadParameter("--max-replicas must be at least --replicas.")
    if ray_address and "://" in ray_address:
        raise BadParameter("--ray-address must be HOST:PORT or auto. Ray Client cannot stream.")
    return Scale(replicas, most or replicas, ray_address)


def launch(settings: ServerSettings, scale: Scale | None) -> None:
    if scale is None:
        run_server(settings)
        return
    if not find_spec("ray"):
        raise RopewayError("Replicas need Ray. Install it with: pip install 'ropeway[cluster]'")
    from ropeway.cluster.driver import run_cluster

    run_cluster(settings, scale)
