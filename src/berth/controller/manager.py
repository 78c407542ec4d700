"""A model as the gateway holds it, and who decides whether it is loaded."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from berth.checkpoints.shape import Task
from berth.controller.pool import ReplicaPool
from berth.engines.base.adapter import ServedModelConfig
from berth.engines.base.translate import RequestTranslator
from berth.hardware.inventory import Device
from berth.planner.plan import ModelPlan
from berth.protocol.errors import ApiError


@dataclass(frozen=True)
class ManagedModel:
    plan: ModelPlan
    config: ServedModelConfig
    pool: ReplicaPool
    translator: RequestTranslator
    load_on_demand: bool = False  # a request would wait for it to load

    @property
    def names(self) -> tuple[str, ...]:
        return self.config.names

    @property
    def task(self) -> Task:
        return self.config.checkpoint.shape.task

    @property
    def is_speech(self) -> bool:
        return self.task == "speech"

    @property
    def is_available(self) -> bool:
        return self.load_on_demand or self.pool.is_available

    @property
    def has_failed(self) -> bool:
        return not self.load_on_demand and self.pool.has_failed


class ModelStatus(NamedTuple):
    state: Literal["loaded", "loading", "unloading", "unloaded"] = "loaded"
    waiting: int = 0  # requests, for it to load
    idle_seconds: float = 0
    last_error: str | None = None  # of loading it


class ModelManager:
    """Where every model stays for as long as the server does, as on a cluster."""

    def hold(self, model: ManagedModel) -> contextlib.AbstractAsyncContextManager[ManagedModel]:
        """The model as it is loaded, which it stays until the context ends."""
        return contextlib.nullcontext(model)

    def presence(self, model: ManagedModel) -> ModelStatus:
        return ModelStatus()

    def devices(self) -> Mapping[Device, str | None]:
        """This machine's, each with why the first plan left it unused."""
        return {}

    def residents(self, listed: Sequence[ManagedModel]) -> Sequence[ManagedModel]:
        """All that hold memory."""
        return listed

    async def load(
        self, model: ManagedModel | str, name: str | None, options: Mapping[str, object]
    ) -> str:
        raise _fixed()

    async def unload(self, model: ManagedModel) -> None:
        raise _fixed()


def _fixed() -> ApiError:
    return ApiError(
        "Models cannot be loaded or unloaded while the server starts, or on Ray. There, "
        "--min-replicas 0 frees an idle model's room.",
        status=409,
    )
