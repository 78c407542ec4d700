"""The planner's inputs: the models to place, and the machine to place them on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from berth.checkpoints.checkpoint import Checkpoint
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
    """A model to place, with its settings and the engine that was chosen for it.

    Attributes:
        given_config: The merged settings, in which every engine flag is still a flag.
    """

    name: str
    checkpoint: Checkpoint
    given_config: DeploymentConfig
    engine: EngineAdapter

    @cached_property
    def config(self) -> DeploymentConfig:
        """The final settings, in which a flag such as vLLM's --max-model-len has set its option.

        They are derived, so a copy of the request for another engine does not inherit them.
        """
        config, shape = self.engine.absorb_flags(self.given_config), self.checkpoint.shape
        # --context applies to every model. It is meant for the others if this one cannot follow it.
        if shape.is_speech or (shape.is_embedding and (config.context or 0) > shape.context):
            return replace(config, context=None)
        return config

    def with_config(self, **changes: Any) -> "ModelRequest":
        """Returns a copy with some of its settings changed."""
        return replace(self, given_config=replace(self.given_config, **changes))
