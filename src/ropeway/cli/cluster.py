"""The flags of `ropeway serve` that run it on Ray, and the same flags from a Serve config file."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from ropeway.cluster.scale import Scale
from ropeway.core.errors import RopewayError
from ropeway.server.settings import ServerSettings
from ropeway.server.startup import run_server

if TYPE_CHECKING:
    from ray.serve import Application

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


def application(args: dict[str, Any]) -> "Application":
    """Ray Serve's application builder. `args` has the flags of `ropeway serve`, and `model`."""
    from typer.main import get_group

    from ropeway.cli.main import app
    from ropeway.cluster.deployments import routed_replicas

    command = get_group(app).commands["serve"]
    values = {name.replace("-", "_"): value for name, value in args.items()}
    if refused := values.keys() & _FOR_SERVE_TO_SET:
        raise RopewayError(f"Set {', '.join(sorted(refused))} in Serve's config, and not in args.")
    if unknown := values.keys() - {parameter.name for parameter in command.params}:
        raise RopewayError(f"`ropeway serve` has no flag for {', '.join(sorted(unknown))}.")
    for parameter in command.params:
        if parameter.multiple and isinstance(value := values.get(parameter.name or ""), str):
            values[parameter.name or ""] = [value]
    built: list[Application] = []
    command.main(
        [],
        "ropeway serve",
        standalone_mode=False,
        default_map=values,
        obj=lambda settings, scale: built.append(routed_replicas(settings, scale or Scale())),
    )
    return built[0]


# Serve's proxy is what listens for HTTP.
_FOR_SERVE_TO_SET = {
    "host",
    "port",
    "metrics_port",
    "metrics_address",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_ca_certs",
    "ray_address",
}
