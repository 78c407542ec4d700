"""The planner's inputs: the models to place, and the machine to place them on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.flags import Flags
from berth.config.settings import DeploymentConfig
from berth.engines.base import EngineAdapter, EngineInstall
from berth.hardware.inventory import Inventory


@dataclass(frozen=True)
class Machine:
    """A machine's hardware, the engines installed on it, and an adapter for each engine by name."""

    inventory: Inventory
    installs: Sequence[EngineInstall]
    adapters: Mapping[str, EngineAdapter]


@dataclass(frozen=True)
class ModelRequest:
    """A model to place, with its final settings and the engine that was chosen for it."""

    name: str
    checkpoint: Checkpoint
    config: DeploymentConfig
    engine: EngineAdapter
    # The engine flags as they were given. Those that duplicate an option are no longer in `config`.
    given_flags: Flags = field(default_factory=Flags)

    def with_config(self, **changes: Any) -> "ModelRequest":
        """Returns a copy with some fields of `config` changed."""
        return replace(self, config=replace(self.config, **changes))
