"""The gateway's own routes: /status and /metrics."""

from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from berth.gateway.rotation import Member
from berth.gateway.router import Model, Router


def status_routes(router: Router) -> list[Route]:
    async def status(request: Request) -> Response:
        models = [_model(model) for model in router.entries]
        return JSONResponse({"draining": router.draining, "models": models})

    async def metrics(request: Request) -> Response:
        return Response(router.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [Route("/status", status), Route("/metrics", metrics)]


def _model(model: Model) -> dict[str, Any]:
    return {
        "name": model.plan.name,
        "names": model.names,
        "engine": model.plan.engine,
        "context": model.plan.context,
        "queued": len(model.rotation.queue),
        "replicas": [_replica(member) for member in model.rotation.members],
    }


def _replica(member: Member) -> dict[str, Any]:
    replica, failure = member.replica, member.replica.failure
    return {
        "state": replica.state,
        "pid": replica.pid,
        "devices": replica.plan.device_ids,
        **replica.whereabouts,
        "in_flight": member.in_flight,
        "served": member.served,
        "restarts": replica.restarts,
        "last_error": failure and f"It {failure}",
        "log_tail": failure.log_tail if failure else [],
    }
