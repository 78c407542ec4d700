"""The gateway's own routes: /status and /metrics."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from berth.controller.manager import ManagedModel
from berth.controller.pool import ReplicaStats
from berth.gateway.router import Router
from berth.hardware.inventory import Device


def status_routes(router: Router) -> list[Route]:
    own_version = version("berth")

    async def status(request: Request) -> Response:
        return JSONResponse(
            {
                "version": own_version,
                "draining": router.draining,
                "models": [_model(router, model) for model in router.entries],
                "devices": _devices(router),
            }
        )

    async def metrics(request: Request) -> Response:
        return Response(router.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [Route("/status", status), Route("/metrics", metrics)]


def _model(router: Router, model: ManagedModel) -> dict[str, Any]:
    presence = router.lodging.presence(model)
    return {
        "name": model.plan.name,
        "names": model.names,
        "task": model.task,
        "state": "failed" if model.has_failed else presence.state,
        "pinned": model.config.is_pinned,
        "last_error": presence.last_error,
        "engine": model.plan.engine,
        "context": model.plan.context,
        "queued": len(model.pool.queue) + presence.waiting,
        "totals": router.metrics.totals(model.plan.name),
        "reasons": model.plan.reasons,
        "replicas": [_replica(member) for member in model.pool.replicas],
    }


def _replica(member: ReplicaStats) -> dict[str, Any]:
    replica, failure = member.replica, member.replica.failure
    return {
        "state": replica.state,
        "pid": replica.pid,
        "devices": replica.plan.device_ids,
        **replica.node_info,
        "in_flight": member.in_flight,
        "served": member.served,
        "restarts": replica.restarts,
        "last_error": failure and f"It {failure}",
        "log_tail": failure.log_tail if failure else [],
    }


def _devices(router: Router) -> list[dict[str, Any]]:
    """With what plans give each replica. On a cluster, only the devices that have one."""

    def listing(device: Device, node: str | None, unused: str | None) -> dict[str, Any]:
        return {
            "id": device.id,
            "node": node,
            "name": device.name,
            "memory_bytes": device.memory_bytes,
            "others_bytes": device.memory_bytes - device.free_bytes,
            "unused": unused,
            "replicas": [],
        }

    listed: dict[tuple[str | None, str], dict[str, Any]] = {
        (None, device.id): listing(device, None, why)
        for device, why in router.lodging.devices().items()
    }
    for model in router.lodging.residents(router.entries):
        for number, member in enumerate(model.pool.replicas, 1):
            replica, plan = member.replica, member.replica.plan
            where = replica.node_info
            for name, device, share in zip(
                plan.device_ids, plan.devices, plan.device_memory, strict=True
            ):
                entry = listed.setdefault(
                    (where.get("node_id"), name), listing(device, where.get("node"), None)
                )
                own = {"model": model.plan.name, "replica": number, "state": replica.state}
                entry["replicas"].append(own | asdict(share))
                entry["unused"] = None
    return list(listed.values())
