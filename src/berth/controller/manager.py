"""The model manager interface, which is all that the gateway knows about a model's lifecycle."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

from berth.checkpoints.shape import Task
from berth.controller.pool import ReplicaPool
from berth.engines.base import EngineCapabilities, RequestTranslator, ServedModelConfig
from berth.engines.registry import ADAPTERS
from berth.hardware.inventory import Device
from berth.planner.plan import ModelPlan


@dataclass(frozen=True)
class ManagedModel:
    """A model that the server offers. The pool is empty while the model is not loaded."""

    plan: ModelPlan
    config: ServedModelConfig
    pool: ReplicaPool
    load_on_demand: bool = False  # a request waits for the model to load, instead of failing

    @cached_property
    def translator(self) -> RequestTranslator:
        return ADAPTERS[self.plan.engine].model_translator(self.config, self.plan.replicas[0])

    @property
    def capabilities(self) -> EngineCapabilities:
        return ADAPTERS[self.plan.engine].capabilities

    @property
    def name(self) -> str:
        """The first of `names`, by which the manager knows the model."""
        return self.plan.name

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
        """Whether a request would be served, perhaps after a wait."""
        return self.load_on_demand or self.pool.is_available

    @property
    def is_starting(self) -> bool:
        """Whether the model loads at start-up, and has neither become ready nor failed."""
        return not (self.load_on_demand or self.pool.has_been_ready or self.pool.has_failed)

    @property
    def has_failed(self) -> bool:
        return not self.load_on_demand and self.pool.has_failed


class ModelStatus(NamedTuple):
    """Where one model is in its lifecycle.

    Attributes:
        idle_timeout_seconds: How long the model stays loaded without a request. It is None for a
            model that the operator set up to stay, and infinite if a client has asked for that.
        can_expire: Whether `ModelManager.set_idle_timeout` has any effect on the model.
    """

    state: Literal["loaded", "loading", "unloading", "unloaded"] = "loaded"
    waiting: int = 0  # requests that wait for the model to load
    idle_seconds: float = 0
    last_error: str | None = None  # why the latest load failed
    idle_timeout_seconds: float | None = None
    can_expire: bool = False


class ManagerStatus(NamedTuple):
    """A snapshot of a model manager, for the monitoring routes."""

    models: Mapping[str, ModelStatus]  # by name
    devices: Mapping[Device, str | None]  # local devices, and why the plan left each one unused
    resident: Sequence[ManagedModel]  # everything that holds memory, even if it is being unloaded


class ModelManager(Protocol):
    """Loads and unloads models. A failure is raised as an `ApiError` for the client."""

    def list(self) -> Sequence[ManagedModel]:
        """Return every model, loaded or not. The list is empty until the server has a plan."""

    def acquire(self, name: str) -> AbstractAsyncContextManager[ManagedModel]:
        """Load the model if necessary, and keep it loaded until the context exits."""

    async def load(self, model: str, name: str | None, options: Mapping[str, object]) -> str:
        """Load a model, and return its name once it is ready.

        `model` is either the name of a listed model, which is reloaded if `options` change its
        settings, or the source of a new model, which is served as `name`.
        """

    async def unload(self, name: str) -> None:
        """Let the model finish its requests, and return once its memory is free."""

    def set_idle_timeout(self, name: str, seconds: float) -> None:
        """Set how long a model that `can_expire` stays loaded without a request.

        This lasts until the model is unloaded, and does not protect it from eviction. The model
        stays listed.
        """

    def status(self) -> ManagerStatus:
        """Report on every model and device."""
