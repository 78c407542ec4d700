"""What the rest of Berth needs to know about an engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from berth.api.requests import GenerationRequest
from berth.planner.plan import ReplicaPlan


@dataclass(frozen=True)
class Binding:
    """What a replica is given at launch, and not by its plan."""

    port: int  # on loopback
    key: str


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: Mapping[str, str]  # over the inherited environment


class EngineAdapter(Protocol):
    name: str

    def check_model(self, folder: Path, model: str) -> None:
        """Raises InputError if it cannot run the model. Only config.json has been downloaded."""

    def launch(self, folder: Path, plan: ReplicaPlan, binding: Binding) -> Launch: ...

    def describe(self, plan: ReplicaPlan, health: Mapping[str, Any]) -> str:
        """A phrase for the start-up line, given the engine's answer on /health."""

    def translate(self, request: GenerationRequest) -> bytes:
        """The request's body in the engine's dialect. Raises ApiError for what it cannot do."""
