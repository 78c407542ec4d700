"""What Berth needs from Ray beyond its public API. Check each item when Ray's pin is raised.

Two more uses cannot be moved here: `GatewayActor.__serve_build_asgi_app__`, and the function that
`vllm_plugin` replaces. `BerthRequestRouter` is built on an API that Ray marks as alpha.
"""

from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray._private.state import available_resources_per_node
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import RequestRouter

HEAD_RESOURCE = "node:__internal_head__"  # Only the head node has it.


def get_free_resources() -> Mapping[str, Mapping[str, float]]:
    """Return the resources that nothing has reserved, by node id."""
    return dict(available_resources_per_node())


def reload_environment() -> None:
    """Make Ray read its environment variables again, as it did when it was imported."""
    ray._config.initialize("")


def start_router(handle: DeploymentHandle[Any]) -> None:
    """Start a handle's router, which would otherwise hear of no replica before the first call."""
    if not handle.is_initialized:
        handle._init()


def get_deployment_name(router: RequestRouter) -> str:
    return router._deployment_id.name


def delete_without_waiting(app_name: str) -> None:
    """Delete an application from one of its own replicas, which could not wait for that."""
    serve.delete(app_name, _blocking=False)


def find_pending_bundles(app_name: str) -> list[Mapping[str, float]] | None:
    """Return the bundles of a replica that Ray has found no room for, if there is one."""
    for group in ray.util.placement_group_table().values():
        if group["state"] == "PENDING" and f"::{app_name}#" in group["name"]:
            return list(group["bundles"].values())
    return None
