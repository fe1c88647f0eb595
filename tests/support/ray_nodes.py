"""A real Ray cluster of two local nodes, with one CPU each."""

import os
from contextlib import contextmanager
from unittest.mock import patch

from huggingface_hub.constants import HF_HOME

from ropeway.cluster.environment import DRIVER, NO_TPUS, private_environment
from tests.support.loopback_only import is_isolated, unroutable_count

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def two_nodes():
    """Yields its address, with this process connected."""
    assert is_isolated(), "Run this through tests.support.loopback_only."
    with (
        private_environment() as variables,
        patch.dict(os.environ, DRIVER | variables | {"HF_HOME": HF_HOME}),
    ):
        import ray
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "resources": NO_TPUS, "object_store_memory": 100 << 20}
        cluster = Cluster()
        try:
            cluster.add_node(**node, include_dashboard=False)
            cluster.add_node(**node)
            ray.init(cluster.address, namespace="serve", log_to_driver=False)
            yield cluster.address
        finally:
            ray.shutdown()
            cluster.shutdown()
    assert unroutable_count() == 0, "Something tried to leave the machine."


def serve_client():
    from ray.serve.context import _get_global_client

    return _get_global_client()


def running_replicas():
    """Serve's details of each, by id."""
    applications = serve_client().get_serve_details()["applications"].values()
    deployments = [app["deployments"].get("Replica") for app in applications]
    return {
        replica["replica_id"]: replica
        for deployment in filter(None, deployments)
        for replica in deployment["replicas"]
        if replica["state"] == "RUNNING"
    }
