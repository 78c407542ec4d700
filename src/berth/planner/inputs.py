"""What the planner is given, beside the hardware."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from berth.checkpoints.shape import ModelShape
from berth.config.settings import DeploymentConfig, EngineName
from berth.hardware.inventory import Inventory

Version = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class EngineInstall:
    """One installation of an engine."""

    engine: EngineName
    program: str
    backends: tuple[str, ...]  # the driver stacks that it can use, `cpu` among them
    version: Version = ()
    device_names: Mapping[str, str] = field(default_factory=dict)  # llama.cpp's -> the device's id
    env: Mapping[str, str] = field(default_factory=dict)  # that it needs to run at all
    assumed: bool = False  # for a machine that is only described
    has_torch: bool = False  # of the built-in engine
    has_kernels: bool = True  # likewise: Berth was installed where there was a C compiler


@dataclass(frozen=True)
class ModelRequest:
    name: str
    shape: ModelShape
    config: DeploymentConfig
    builtin_objection: str | None = None  # why the built-in engine cannot run it
    uses_beam_search: bool = False  # its requests use beams unless they say otherwise

    def with_config(self, **changes: Any) -> "ModelRequest":
        """Returns a copy with some fields of `config` changed."""
        return replace(self, config=replace(self.config, **changes))


@dataclass(frozen=True)
class Machine:
    """A machine's hardware, the engines installed on it, and an adapter for each engine by name."""

    inventory: Inventory
    installs: Sequence[EngineInstall]
    adapters: Mapping[Any, Any]
