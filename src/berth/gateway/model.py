"""A model as the gateway holds it, and who decides whether it is loaded."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from berth.api.errors import ApiError
from berth.checkpoints.shape import Task
from berth.engines.adapter import Served
from berth.engines.dialects.dialect import Dialect
from berth.gateway.rotation import Rotation
from berth.hardware.inventory import Device
from berth.planner.plan import ModelPlan


@dataclass(frozen=True)
class Model:
    plan: ModelPlan
    served: Served
    rotation: Rotation
    dialect: Dialect
    on_call: bool = False  # a request would wait for it to load

    @property
    def names(self) -> tuple[str, ...]:
        return self.served.names

    @property
    def task(self) -> Task:
        return self.served.source.shape.task

    @property
    def is_speech(self) -> bool:
        return self.task == "speech"

    @property
    def is_available(self) -> bool:
        return self.on_call or self.rotation.is_available

    @property
    def has_failed(self) -> bool:
        return not self.on_call and self.rotation.has_failed


class Presence(NamedTuple):
    state: Literal["loaded", "loading", "unloading", "unloaded"] = "loaded"
    waiting: int = 0  # requests, for it to load
    idle_seconds: float = 0
    last_error: str | None = None  # of loading it


class Lodging:
    """Where every model stays for as long as the server does, as on a cluster."""

    def hold(self, model: Model) -> contextlib.AbstractAsyncContextManager[Model]:
        """The model as it is loaded, which it stays until the context ends."""
        return contextlib.nullcontext(model)

    def presence(self, model: Model) -> Presence:
        return Presence()

    def devices(self) -> Mapping[Device, str | None]:
        """This machine's, each with why the first plan left it unused."""
        return {}

    def residents(self, listed: Sequence[Model]) -> Sequence[Model]:
        """All that hold memory."""
        return listed

    async def load(
        self, model: Model | str, name: str | None, options: Mapping[str, object]
    ) -> str:
        raise _fixed()

    async def unload(self, model: Model) -> None:
        raise _fixed()


def _fixed() -> ApiError:
    return ApiError(
        "Models cannot be loaded or unloaded while the server starts, or on Ray. There, "
        "--min-replicas 0 frees an idle model's room.",
        status=409,
    )
