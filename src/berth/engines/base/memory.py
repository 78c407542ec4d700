"""The interface through which the planner asks how much memory an engine needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.flags import Flags
from berth.config.settings import DeploymentConfig
from berth.engines.base.install import EngineInstall
from berth.engines.base.replica import CachePool, MemoryUsage, ParallelConfig
from berth.errors import InputError
from berth.hardware.inventory import Device

# A KV cache in host memory stops growing here by default, since prefix caching eventually fills it.
DEFAULT_HOST_KV_TOKENS = 65536


@dataclass(frozen=True)
class DeviceBudget:
    """A device, and how much of its memory a replica may use."""

    device: Device
    free_bytes: int


@dataclass(frozen=True)
class CapacityRequest:
    """What one replica must hold: `contexts` sequences of `context` tokens each."""

    parallel: ParallelConfig
    context: int
    contexts: int = 1
    fill: bool = False  # The KV cache may grow beyond that, into the rest of the budgets.


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a replica would use, and the engine settings that make it use that much.

    Fields that `ReplicaPlan` also has are described there.
    """

    device_memory: tuple[MemoryUsage, ...]
    shortfall_bytes: int  # Summed over all budgets. The replica fits only if this is 0.
    kv_tokens: int
    full_contexts: float
    max_num_seqs: int
    flags: Flags = field(default_factory=Flags)
    tuning_env: Mapping[str, str] = field(default_factory=dict)
    cache_pools: tuple[CachePool, ...] = ()
    host_bytes: int = 0
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    computes_on_host: bool = False  # Some layers run on the CPU, beside those on accelerators.


@dataclass(eq=False)
class MemoryEstimator(ABC):
    """Estimates the memory of one model under one installation of an engine, with no I/O.

    The constructor raises InputError for settings that the engine cannot take.

    Attributes:
        context_extension_flags: Engine flags that allow a context longer than the model's own.
        uncounted_flags: Engine flags whose effect on memory is not estimated.
        quantized_kv_flags: Engine flags that halve the KV cache, where `--kv-precision` cannot.
        small_precisions: The values of `--precision` that may shrink the weights, the best first.
    """

    context_extension_flags: ClassVar[tuple[str, ...]] = ()
    uncounted_flags: ClassVar[tuple[str, ...]] = ()
    quantized_kv_flags: ClassVar[str] = ""
    small_precisions: ClassVar[tuple[str, ...]] = ()

    checkpoint: Checkpoint
    config: DeploymentConfig
    install: EngineInstall

    def __post_init__(self) -> None:
        self.shape = self.checkpoint.shape
        self.flags = self.config.engine_args
        self.draft = None if self.config.speculation == "off" else self.checkpoint.draft
        self.warnings: list[str] = []

    @abstractmethod
    def parallel_configs(self) -> list[ParallelConfig]:
        """Return the configurations that the model and the settings allow, best first."""

    @abstractmethod
    def estimate(self, budgets: Sequence[DeviceBudget], request: CapacityRequest) -> MemoryEstimate:
        """Estimate one replica. `budgets` has an entry for each rank, stage by stage."""

    def invalid_tp_reason(self, tp_size: int) -> str | None:
        """Return why the model cannot be sharded across this many devices, or None if it can."""
        return None

    def is_redundant(self, parallel: ParallelConfig) -> bool:
        """Return whether wider tensor parallelism on the same identical GPUs holds as much."""
        return False

    def offload_options(self) -> list[str]:
        """Return engine flags that offload the model to host memory, from most to least."""
        return []

    def can_use_int8_kv(self) -> bool:
        """Return whether adding `--kv-precision int8` would shrink the KV cache."""
        return False

    def quantized_variants(self) -> list[tuple[str, Checkpoint]]:
        """Name each smaller quantization that the engine could load, with the model in it."""
        return []

    def _reject_builtin_options(self, title: str, precisions: Sequence[str] = ()) -> None:
        """Raise InputError for an option that only the built-in engine implements."""
        if self.config.precision not in (None, "stored", *precisions):
            option = f"--precision {self.config.precision}"
        elif self.config.executor or self.config.kv_tokens:
            option = "--executor" if self.config.executor else "--kv-tokens"
        elif self.config.saved_states is not None:
            option = "--saved-states"
        elif self.config.draft_precision:
            option = "--draft-precision"
        else:
            return
        raise InputError(
            f"{option} is for the built-in engine, and this model would run on {title}. "
            "Leave the option out, or choose --engine builtin.",
            code="unsupported_option",
        )


def count_shortfall(usages: Sequence[MemoryUsage], budgets: Sequence[DeviceBudget]) -> int:
    """Return the bytes by which the usages exceed their budgets."""
    pairs = zip(usages, budgets, strict=True)
    return sum(max(0, usage.total_bytes - budget.free_bytes) for usage, budget in pairs)


def find_largest(low: int, high: int, predicate: Callable[[int], bool]) -> int | None:
    """Return the largest number from `low` to `high` that passes, or None if none does.

    This is a binary search, so every number below one that passes must pass too.
    """
    if low <= high and predicate(high):
        return high
    if low >= high or not predicate(low):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if predicate(middle) else (low, middle)
    return low


def partition_layers(layer_bytes: Sequence[int], capacities: Sequence[int]) -> list[int]:
    """Return how many consecutive layers each device takes, so that all are about equally full.

    Every device takes at least one layer. The search bisects on the fraction of each device that
    may be filled, which exceeds 1 if the layers do not fit.
    """
    capacities = [max(1, capacity) for capacity in capacities]

    def assign(fraction: float) -> tuple[list[int], bool]:
        counts, end, fits = [], 0, True
        for index, capacity in enumerate(capacities):
            later_devices = len(capacities) - index - 1
            start, used_bytes = end, 0
            while end < len(layer_bytes) - later_devices:
                is_full = used_bytes + layer_bytes[end] > fraction * capacity
                if is_full and end > start and later_devices:
                    break
                used_bytes += layer_bytes[end]
                end += 1
            counts.append(end - start)
            # A device must take one layer, so that layer need only fit in the whole device.
            fits &= used_bytes <= (max(fraction, 1) if end - start == 1 else fraction) * capacity
        return counts, fits

    low, high = 0.0, 1.0
    if not assign(high)[1]:
        high = 2 * (sum(layer_bytes) + len(capacities) * max(layer_bytes)) / sum(capacities)
    for _ in range(8):
        middle = (low + high) / 2
        low, high = (low, middle) if assign(middle)[1] else (middle, high)
    return assign(high)[0]
