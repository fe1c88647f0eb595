"""Divides a node's cores and memory among the replicas that Ray may place on it."""

import sys

from ropeway.server.settings import ServerSettings


def thread_count_of(settings: ServerSettings) -> int | None:
    """The cores that a replica needs, since its models take turns. None is all of a node's."""
    counts = [spec.settings.threads for spec in settings.models]
    return None if None in counts else max(filter(None, counts), default=1)


def needs_gpu(settings: ServerSettings) -> bool:
    return any(spec.settings.device == "cuda" for spec in settings.models)


def memory_share_bytes(threads: int | None, max_replicas: int) -> int:
    """Call it in a replica. Unbounded for one that is sure to be alone on its node.

    What is available now would not do: replicas load at once, and their pools fill only later.
    """
    import ray
    from ray import serve

    if threads is None:  # Such replicas are placed one to a node.
        return sys.maxsize
    node_id = ray.get_runtime_context().get_node_id()
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    [resources] = (node["Resources"] for node in nodes if node["NodeID"] == node_id)
    # Serve's config may ask for more replicas than the flags do.
    most = max(max_replicas, serve.get_replica_context().world_size)
    replica_count = min(most, int(resources["CPU"]) // threads)
    return int(resources["memory"]) // replica_count if replica_count > 1 else sys.maxsize
