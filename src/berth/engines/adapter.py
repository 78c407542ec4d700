"""What the rest of Berth needs to know about an engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from berth.checkpoints.source import Source
from berth.engines.dialects.dialect import Dialect
from berth.planner.plan import ReplicaPlan
from berth.settings.hosting import Hosting
from berth.settings.runtime import Service


@dataclass(frozen=True)
class Served:
    names: tuple[str, ...]  # the first is the plan's
    source: Source
    sampling: Mapping[str, Any]  # for requests that leave these fields out
    hosting: Hosting
    splits_reasoning: bool = False
    is_pinned: bool = False
    idle_seconds: float | None = None

    def max_queue(self, service: Service) -> int:
        return service.max_queue if self.hosting.max_queue is None else self.hosting.max_queue


@dataclass(frozen=True)
class Binding:
    """What a replica is given at launch, and not by its plan."""

    port: int
    key: str
    host: str = "127.0.0.1"


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: Mapping[str, str]  # over the inherited environment
    notes: tuple[str, ...] = ()  # for whoever reads the command
    warnings: tuple[str, ...] = ()


class EngineAdapter(Protocol):
    name: str
    runs: str  # this and `beams` are for `berth engines`
    beams: str
    dialect: Dialect
    key_variable: str  # a flag would show the key in every process list

    def complete(self, source: Source) -> None:
        """Downloads what the engine does not fetch for itself, and checks what is there."""

    def launch(self, served: Served, plan: ReplicaPlan, environ: Mapping[str, str]) -> Launch:
        """Complete but for its binding. The engine takes `--port` last."""

    def describe(self, plan: ReplicaPlan, health: bytes) -> str:
        """A phrase for the start-up line, given the engine's answer on /health."""
