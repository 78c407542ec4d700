"""What the rest of Berth needs to know about an engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.ray_options import RayOptions
from berth.config.settings import ServerConfig
from berth.engines.base.translate import RequestTranslator
from berth.planner.plan import ReplicaPlan


@dataclass(frozen=True)
class ServedModelConfig:
    names: tuple[str, ...]  # the first is the plan's
    checkpoint: Checkpoint
    sampling: Mapping[str, Any]  # for requests that leave these fields out
    ray_options: RayOptions
    splits_reasoning: bool = False
    is_pinned: bool = False
    idle_seconds: float | None = None

    def max_queue(self, service: ServerConfig) -> int:
        return (
            service.max_queue if self.ray_options.max_queue is None else self.ray_options.max_queue
        )


@dataclass(frozen=True)
class Endpoint:
    """What a replica is given at launch, and not by its plan."""

    port: int
    key: str
    host: str = "127.0.0.1"


@dataclass(frozen=True)
class LaunchCommand:
    command: list[str]
    env: Mapping[str, str]  # over the inherited environment
    notes: tuple[str, ...] = ()  # for whoever reads the command
    warnings: tuple[str, ...] = ()


class EngineAdapter(Protocol):
    name: str
    runs: str  # this and `beams` are for `berth engines`
    beams: str
    dialect: RequestTranslator
    api_key_variable: str  # a flag would show the key in every process list

    def download(self, source: Checkpoint) -> None:
        """Downloads what the engine does not fetch for itself, and checks what is there."""

    def build_command(
        self, served: ServedModelConfig, plan: ReplicaPlan, environ: Mapping[str, str]
    ) -> LaunchCommand:
        """Complete but for its binding. The engine takes `--port` last."""

    def describe(self, plan: ReplicaPlan, health: bytes) -> str:
        """A phrase for the start-up line, given the engine's answer on /health."""
