"""What Ray must find in its environment. It reads most of it once, when it is imported."""

import logging
import os
import secrets
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ropeway.compute.cpu.machine import usable_memory_bytes
from ropeway.core.errors import RopewayError

DIRECT_CALLS = {
    # A token takes no turn through the object store, and no hand-over between threads.
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    # The most that gRPC can carry. Serve's 4 MiB is less than a large tokenizer, or our own limits.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
}
DRIVER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",  # It would take the lines of the request log for repeats.
    "RAY_COLOR_PREFIX": "0",  # It would write colours to files too.
    **DIRECT_CALLS,
}
_ON_THIS_MACHINE_ONLY = {
    # Despite its name: use loopback, and do not find an address by aiming at a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A node that `ray start` made posts once even so, to say that it will not report.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Serve has each replica listen on every interface, for calls that it unpickles.
    "RAY_AUTH_MODE": "token",
}
NO_TPUS = {"TPU": 0.0}
"""As a node's resources. Where Ray finds TPUs, it asks a metadata server about them."""


@contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """The variables of a Ray that contacts nothing outside this machine, and admits no stranger."""
    with TemporaryDirectory(prefix="ropeway-") as home:
        # Without this file Ray asks three clouds' metadata servers where it is, reports on or off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield _ON_THIS_MACHINE_ONLY | {
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),  # It would follow HOME.
        }


@contextmanager
def private_ray(cpu_count: int, gpu_count: int) -> Iterator[None]:
    """Starts a Ray on this machine, and connects to it. Enter it before Ray is imported."""
    home = str(Path.home())
    with private_environment() as variables:
        os.environ.update(variables)
        # Serve's controller would warn of its own use of Ray.
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning:ray.runtime_context")
        import ray

        try:
            ray.init(
                "local",
                num_cpus=cpu_count,
                _memory=usable_memory_bytes(),  # The replicas divide it.
                resources=NO_TPUS,
                include_dashboard=False,
                object_store_memory=100 << 20,  # Calls do not pass through it.
                logging_level=logging.WARNING,
                runtime_env={"env_vars": {"HOME": home}},  # Models are cached under the real one.
            )
            os.environ["HOME"] = home
            found = ray.cluster_resources().get("GPU", 0)
            if found < gpu_count:  # Serve would wait for ever for more.
                raise RopewayError(
                    f"With --device cuda each replica takes a GPU: {gpu_count} needed, "
                    f"but Ray finds {found:g} on this machine."
                )
            yield
        finally:
            ray.shutdown()
