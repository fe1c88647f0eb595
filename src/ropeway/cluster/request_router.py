"""Our end of Serve's routing: it tells the fleet who is there, and obeys the fleet's choices."""

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from ropeway.cluster.fleet import Fleet


class AddressedRouter(RequestRouter):
    """Sends each call to the replica that its first argument names."""

    def initialize_state(self, **_: object) -> None:
        self._ids: dict[str, ReplicaID] = {}

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        """A replica that is scaled away stays within reach until the fleet is done with it."""
        fleet = Fleet.of_application.get(self.app_name)
        listed = {replica.replica_id.unique_id for replica in replicas}
        leaving = [
            replica
            for id_, replica in self.curr_replicas.items()
            if fleet and id_.unique_id not in listed and id_.unique_id in fleet.members
        ]
        super().update_replicas(replicas + leaving)
        self._ids = {id_.unique_id: id_ for id_ in self.curr_replicas}
        if fleet:
            fleet.loop.call_soon_threadsafe(fleet.on_listed, listed)

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        if fleet := Fleet.of_application.get(self.app_name):
            fleet.loop.call_soon_threadsafe(fleet.on_died, replica_id.unique_id)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        id_ = self._ids.get(pending_request.args[0])
        replica = self.curr_replicas.get(id_) if id_ else None
        return [[replica]] if replica else []  # It has gone, so the fleet will cancel the call.
