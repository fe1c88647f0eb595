"""`ropeway serve` as an application that a Ray Serve config file can name."""

from typing import Any

from ray.serve import Application
from typer.main import get_group

from ropeway.cli.main import app
from ropeway.cluster.deployments import routed_replicas
from ropeway.cluster.scale import Scale
from ropeway.core.errors import RopewayError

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


def application(args: dict[str, Any]) -> Application:
    """Ray Serve's application builder. `args` has the flags of `ropeway serve`, and `model`."""
    command = get_group(app).commands["serve"]
    values = {name.replace("-", "_"): value for name, value in args.items()}
    if refused := values.keys() & _FOR_SERVE_TO_SET:
        raise RopewayError(f"Set {', '.join(sorted(refused))} in Serve's config, and not in args.")
    if unknown := values.keys() - {parameter.name for parameter in command.params}:
        raise RopewayError(f"`ropeway serve` has no flag for {', '.join(sorted(unknown))}.")
    for parameter in command.params:
        is_list = parameter.multiple or parameter.nargs == -1
        if is_list and isinstance(value := values.get(parameter.name or ""), str):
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
