"""What the engine's HTTP front ends have in common."""

from collections.abc import Awaitable

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from berth.http.bodies import BodyReader
from berth.http.frontend import ApiRoute, Frontend
from berth.inference.async_engine import AsyncEngine
from berth.protocol.limits import NO_LIMITS
from berth.utils.validation import Json


class EngineFrontend(Frontend):
    """The routes of one kind of model. An engine process has exactly one front end.

    Attributes:
        failure: Raises if the engine has failed, and otherwise never completes.
    """

    failure: Awaitable[None]
    bodies = BodyReader(NO_LIMITS)  # The gateway has already applied the operator's limits.

    @ApiRoute("GET", "/health", public=True)
    async def health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok", **self.describe_health()})

    def describe_health(self) -> Json:
        """Return the executor's description, and the step count that the watchdog follows."""
        raise NotImplementedError


def describe_engine_health(engine: AsyncEngine) -> Json:
    return {
        "executor": engine.core.executor.description,
        "steps": engine.num_steps,
        "held_blocks": engine.core.scheduler.make_stats().num_used_blocks,
    }
