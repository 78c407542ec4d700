"""The request router that Ray runs inside the gateway's process.

Ray pickles this module by value, so state that it shares with the gateway lives in `remote`.
"""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from berth.ray import internals, remote


class BerthRequestRouter(RequestRouter):
    """Tells the gateway which replicas exist, and sends each call to the one that it chose."""

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        if listener := remote.replica_listeners.get(internals.get_deployment_name(self)):
            listener(
                {r.replica_id.unique_id: r.routing_stats or r.replica_metadata for r in replicas}
            )

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        chosen_id = None
        if pending_request:
            pending_request.routing_context.should_backoff = True
            chosen_id = pending_request.kwargs.get("replica_id")
        chosen = [r for r in candidate_replicas if r.replica_id.unique_id == chosen_id]
        return [chosen or candidate_replicas]  # The chosen replica may have gone since.
