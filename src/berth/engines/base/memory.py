"""What a memory model tells the planner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from berth.checkpoints.shape import ModelShape
from berth.config.flags import Flags
from berth.config.settings import ENGINE_TITLES, DeploymentConfig
from berth.errors import InputError
from berth.hardware.inventory import Device
from berth.planner.inputs import EngineInstall
from berth.planner.plan import MemoryUsage, ParallelConfig

# A cache in the host's memory, unless more is asked for. The prefix cache fills it in the end.
DEFAULT_HOST_KV_TOKENS = 65536


@dataclass(frozen=True)
class DeviceBudget:
    device: Device
    free_bytes: int


@dataclass(frozen=True)
class CapacityRequest:
    parallel: ParallelConfig
    context: int
    contexts: int = 1  # full ones, at once
    fill: bool = False  # the cache may grow into the rest of the rooms


@dataclass(frozen=True)
class MemoryEstimate:
    device_memory: tuple[MemoryUsage, ...]  # for each room
    shortfall_bytes: int  # over all rooms; 0 if it fits
    kv_tokens: int
    full_contexts: float
    max_num_seqs: int
    flags: Flags = field(default_factory=Flags)
    tuning_env: Mapping[str, str] = field(default_factory=dict)
    host_bytes: int = 0
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    computes_on_host: bool = False  # as well as on its accelerators


class MemoryEstimator(ABC):
    """For one model under one build. Raises InputError for settings that the engine cannot take."""

    # True where a split by layers is the usual thing, over any cards, and not the last resort.
    spreads_freely: ClassVar[bool] = False
    # Flags that repeat one of Berth's options: spellings -> the field of `Runtime`.
    twin_flags: ClassVar[Mapping[tuple[str, ...], str]] = {}
    # Flags that Berth must set itself: spellings -> what to use instead.
    reserved_flags: ClassVar[Mapping[tuple[str, ...], str]] = {}
    # With one of these, a context may be longer than the model's own.
    context_extension_flags: ClassVar[tuple[str, ...]] = ()
    # These take or free memory that is not counted.
    uncounted_flags: ClassVar[tuple[str, ...]] = ()
    quantized_kv_flags: ClassVar[str] = ""  # flags that halve it

    def __init__(self, shape: ModelShape, runtime: DeploymentConfig, build: EngineInstall) -> None:
        self.shape = shape
        self.runtime = runtime
        self.build = build
        self.flags = runtime.engine_args
        self.warnings: list[str] = []

    @classmethod
    def settle(cls, runtime: DeploymentConfig) -> DeploymentConfig:
        """Moves the engine's flags for what Berth has an option for into that option."""
        flags = runtime.engine_args
        for spellings, instead in cls.reserved_flags.items():
            if flag := flags.find(*spellings):
                raise InputError(f"{flag.title} is one that Berth sets itself. {instead}.")
        settled: dict[str, Any] = {}
        for spellings, name in cls.twin_flags.items():
            if not (flag := flags.find(*spellings)):
                continue
            value = None if flags.text(*spellings) == "auto" else flags.count(*spellings, least=-1)
            if value and value > 0:
                if getattr(runtime, name) not in (None, value):
                    option = f"--{name.replace('_', '-')} {getattr(runtime, name)}"
                    raise InputError(f"{flag.title} {value} contradicts {option}.")
                settled[name] = value
            flags = flags.without(*spellings)
        return replace(runtime, engine_args=flags, **settled)

    @abstractmethod
    def parallel_configs(self) -> list[ParallelConfig]:
        """Those that are valid and agree with the settings, the best first."""

    @abstractmethod
    def estimate(self, rooms: Sequence[DeviceBudget], demand: CapacityRequest) -> MemoryEstimate:
        """There is a room for each rank, stage by stage."""

    def objection(self, device: Device) -> str | None:
        """Why this build cannot run the model on a device that it reaches."""
        return None

    def invalid_tp_reason(self, tensor: int) -> str | None:
        """Why the model's shape does not divide by so many."""
        return None

    def is_redundant(self, split: ParallelConfig) -> bool:
        """True of stages where a wider tensor split of the same like cards holds about as much."""
        return False

    def offload_options(self) -> list[str]:
        """Flags that each keep less of the model in the host's memory than the one before."""
        return []

    def _refuse_builtin_options(self, precisions: Sequence[str] = ()) -> None:
        title = ENGINE_TITLES[self.build.engine]
        option = "--kv-tokens" if self.runtime.kv_tokens else None
        option = "--executor" if self.runtime.executor else option
        if self.runtime.precision not in (None, *precisions):
            option = f"--precision {self.runtime.precision}"
        if option:
            raise InputError(
                f"{option} is for the built-in engine, and this model would run on {title}. "
                "Leave it out, or choose --engine builtin."
            )


def shortfall(shares: Sequence[MemoryUsage], rooms: Sequence[DeviceBudget]) -> int:
    pairs = zip(shares, rooms, strict=True)
    return sum(max(0, share.total_bytes - room.free_bytes) for share, room in pairs)


def find_largest(least: int, most: int, holds: Callable[[int], bool]) -> int | None:
    """The largest number for which `holds` is true, given that it is for all below that."""
    if most < least or holds(most):
        return most if most >= least else None
    if not holds(least):
        return None
    while most - least > 1:
        middle = (least + most) // 2
        least, most = (middle, most) if holds(middle) else (least, middle)
    return least


def balanced(costs: Sequence[int], capacities: Sequence[int]) -> list[int]:
    """How many consecutive items each device takes, at least one, so that all are equally full."""

    def deal(share: float) -> tuple[list[int], bool]:
        counts, position, fits = [], 0, True
        for index, capacity in enumerate(capacities):
            later = len(capacities) - index - 1
            first, used = position, 0
            while position < len(costs) - later and (
                position == first or not later or used + costs[position] <= share * capacity
            ):
                used += costs[position]
                position += 1
            counts.append(position - first)
            # A first item that is over its share but within the device is no reason to go on.
            fits &= used <= max(share, position - first == 1) * capacity
        return counts, fits

    capacities = [max(1, capacity) for capacity in capacities]
    high = (
        1.0 if deal(1.0)[1] else 2 * (sum(costs) + len(capacities) * max(costs)) / sum(capacities)
    )
    low = 0.0
    for _ in range(8):
        middle = (low + high) / 2
        low, high = (low, middle) if deal(middle)[1] else (middle, high)
    return deal(high)[0]
