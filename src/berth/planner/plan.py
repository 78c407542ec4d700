"""The planner's result. A replica's port and API key are not in it: they are set at launch."""

from collections.abc import Mapping
from dataclasses import dataclass

from berth.engines.base import ReplicaPlan
from berth.hardware.inventory import Inventory
from berth.planner.messages import Message


@dataclass(frozen=True)
class Alternative:
    """A layout that also fits, and is better than the chosen one in one respect."""

    layout: str  # such as "2 x TP2"
    context: int
    full_contexts: int
    gain: str
    options: str  # the command-line options that select it


@dataclass(frozen=True)
class SettingOrigin:
    """A setting's final value, and where it was given."""

    setting: str  # an option, a sampling default, or an engine flag with its values
    value: str
    origin: str


@dataclass(frozen=True)
class ModelPlan:
    """How one model is served: its engine, context length and replicas, with the reasons."""

    name: str
    engine: str
    engine_title: str
    context: int
    replicas: tuple[ReplicaPlan, ...]
    reasons: tuple[Message, ...]
    alternatives: tuple[Alternative, ...] = ()
    origins: tuple[SettingOrigin, ...] = ()
    replica_bounds: tuple[int, int] | None = None  # the minimum and maximum, if Ray autoscales it
    on_demand: bool = False

    @property
    def full_contexts(self) -> int:
        """How many requests of the full context length fit in the replicas' KV caches at once."""
        return sum(int(replica.full_contexts) for replica in self.replicas)


@dataclass(frozen=True)
class Plan:
    """How a set of models is served on one machine or cluster."""

    inventory: Inventory
    models: tuple[ModelPlan, ...]
    unused: Mapping[str, Message]  # device id -> why no replica uses the device
    warnings: tuple[str, ...]
