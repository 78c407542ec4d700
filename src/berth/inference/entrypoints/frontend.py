"""What the engine's HTTP front ends have in common."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from berth.http.bodies import BodyReader
from berth.http.frontend import ApiRoute, Frontend
from berth.inference.async_engine import AsyncEngine
from berth.inference.embedding.batcher import EmbeddingBatcher
from berth.protocol.limits import NO_LIMITS


class EngineFrontend(Frontend):
    """The routes of one kind of model. An engine process has exactly one front end."""

    engine: AsyncEngine | EmbeddingBatcher
    bodies = BodyReader(NO_LIMITS)  # The gateway has already applied the operator's limits.

    @ApiRoute("GET", "/health", public=True)
    async def health(self, request: Request) -> Response:
        """Report the executor in use, and the step count that the watchdog follows."""
        engine = self.engine
        health = {"status": "ok", "executor": engine.description, "steps": engine.num_steps}
        if isinstance(engine, AsyncEngine):
            health["held_blocks"] = engine.core.scheduler.make_stats().num_used_blocks
        return JSONResponse(health)
