"""What the rest of Berth needs to know about an engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from berth.api.requests import GenerationRequest
from berth.checkpoints.source import Source
from berth.planner.plan import ReplicaPlan


@dataclass(frozen=True)
class Served:
    names: tuple[str, ...]  # the first is the plan's
    source: Source


@dataclass(frozen=True)
class Binding:
    """What a replica is given at launch, and not by its plan."""

    port: int  # on loopback
    key: str


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: Mapping[str, str]  # over the inherited environment
    cpus: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()  # for whoever reads the command


class EngineAdapter(Protocol):
    name: str
    key_variable: str  # a flag would show the key in every process list

    def complete(self, source: Source) -> None:
        """Downloads what the engine does not fetch for itself, and checks what is there."""

    def launch(self, served: Served, plan: ReplicaPlan) -> Launch:
        """Complete but for its binding. The engine takes `--port` last."""

    def describe(self, plan: ReplicaPlan, health: Mapping[str, Any]) -> str:
        """A phrase for the start-up line, given the engine's answer on /health."""

    def translate(self, request: GenerationRequest) -> bytes:
        """The request's body in the engine's dialect. Raises ApiError for what it cannot do."""


def bound(adapter: EngineAdapter, plan: ReplicaPlan, binding: Binding) -> Launch:
    command = [*plan.command, "--port", str(binding.port)]
    return Launch(command, {**plan.env, adapter.key_variable: binding.key}, plan.cpus)
