"""The request router that Ray runs inside the gateway. Ray sends this module there by value."""

from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from berth.ray import remote


class BerthRequestRouter(RequestRouter):
    """It tells the gateway which replicas Ray has, and sends each lease to the one it chose."""

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        remote.note_running(
            self._deployment_id.name,
            {
                replica.replica_id.unique_id: replica.routing_stats or replica.replica_metadata
                for replica in replicas
            },
        )

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        wanted: Any = None
        if pending_request:
            pending_request.routing_context.should_backoff = True
            wanted = pending_request.kwargs.get("replica")
        chosen = [each for each in candidate_replicas if each.replica_id.unique_id == wanted]
        return [chosen or candidate_replicas]  # it may have gone since
