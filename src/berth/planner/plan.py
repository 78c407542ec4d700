"""The planner's results: a plan with its reasons, or the error for models that do not fit.

A replica's port and API key are not in a plan, because they are set at launch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from berth.engines.base import ReplicaPlan
from berth.errors import InputError
from berth.hardware.inventory import Inventory

UNKNOWN_FORMAT = "unknown"


class Message(str):
    """A reason, warning or remedy. It is an ordinary string that also has a stable `code`.

    Programs and tests check the code, so that they need not match the wording.
    """

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        message = super().__new__(cls, text)
        message.code = code
        return message

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.code, str(self))


class DoesNotFitError(InputError):
    """A model does not fit. `code` says what it lacks, and each of `remedies` would make it fit."""

    remedies: Sequence[Message] = ()


@dataclass(frozen=True)
class Alternative:
    """A layout that also fits, and is better than the chosen one in one respect.

    The field names are keys of `berth plan --json`.
    """

    layout: str  # such as "2 x TP2"
    context: int
    full_contexts: int
    gain: str
    options: str  # the command-line options that select it


@dataclass(frozen=True)
class SettingOrigin:
    """A setting's final value, and its source. The field names are keys of `berth plan --json`."""

    setting: str  # an option, a sampling default, or an engine flag with its values
    value: str
    origin: str


@dataclass(frozen=True)
class ChatAbilities:
    """What a model can do in a chat. The field names are keys of `berth plan --json`.

    A format is None if the model's chat template has none, and `UNKNOWN_FORMAT` if Berth does not
    recognize it.
    """

    tool_format: str | None
    reasoning_format: str | None
    opens_reasoning: bool  # by default, the prompt ends inside the reasoning
    images: bool  # the replicas take images
    template_images: bool  # the chat template has a place for them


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
    chat: ChatAbilities | None = None  # None for a model that does not chat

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


def join_names(names: Sequence[str], limit: int = 4) -> str:
    """Lists up to `limit` names and counts the rest, as in "a and b" or "a, b and 3 more"."""
    *others, last = [*names[:limit], f"{len(names) - limit} more"] if len(names) > limit else names
    return f"{', '.join(others)} and {last}" if others else last


def describe_backend(backend: str) -> str:
    """Spells a backend for a sentence, as in "CUDA", "ROCm" or "the CPU"."""
    spellings = {"cpu": "the CPU", "rocm": "ROCm", "metal": "Metal", "vulkan": "Vulkan"}
    return spellings.get(backend, backend.upper())
