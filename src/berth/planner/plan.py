"""A plan says what each replica needs. Its port and key are bound later, at launch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from berth.config.flags import Flags
from berth.config.settings import EngineName
from berth.hardware.inventory import Device, Inventory
from berth.planner.inputs import EngineInstall


@dataclass(frozen=True, order=True)
class ParallelConfig:
    tensor: int = 1
    pipeline: int = 1

    @property
    def size(self) -> int:
        return self.tensor * self.pipeline

    def __str__(self) -> str:
        return f"TP{self.tensor}" + (f" x PP{self.pipeline}" if self.pipeline > 1 else "")


@dataclass(frozen=True)
class MemoryUsage:
    weights_bytes: int
    overhead_bytes: int
    kv_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.overhead_bytes + self.kv_bytes


@dataclass(frozen=True)
class DeviceBackend:
    """How an engine reaches a device."""

    install: EngineInstall
    backend: str


@dataclass(frozen=True)
class PlacementGroupSpec:
    """What a replica asks of a cluster."""

    bundles: tuple[Mapping[str, float], ...]  # of its placement group
    excluded_nodes: tuple[str, ...]  # the ids of nodes that have those resources and cannot run it
    memory_bytes: int  # its part of the host's
    contexts: int  # full ones that it must hold


@dataclass(frozen=True)
class ReplicaPlan:
    device_backend: DeviceBackend
    devices: tuple[Device, ...]  # in rank order; a CPU or a NUMA node counts as one
    parallel: ParallelConfig
    context: int
    threads: int
    cpus: tuple[int, ...]  # those that it is pinned to, if any
    device_memory: tuple[MemoryUsage, ...]  # for each device
    host_bytes: int  # weights and cache that stay off its accelerators
    spare_host_bytes: int  # its part of what no replica has claimed
    kv_tokens: int
    full_contexts: float
    max_num_seqs: int  # requests that it works on at once
    flags: Flags  # the user's and the memory model's
    tuning_env: Mapping[str, str]  # the memory model's variables
    # Written by the engine's adapter:
    command: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    placement_group: PlacementGroupSpec | None = None  # on a cluster

    @property
    def spans_nodes(self) -> bool:
        return self.placement_group is not None and len(self.placement_group.bundles) > 1

    @property
    def device_ids(self) -> list[str]:
        return ["cpu" if device.backend == "cpu" else device.id for device in self.devices]

    @property
    def memory(self) -> MemoryUsage:
        """On its fullest device."""
        pairs = zip(self.device_memory, self.devices, strict=True)
        return max(pairs, key=lambda pair: pair[0].total_bytes / pair[1].memory_bytes)[0]


@dataclass(frozen=True)
class Alternative:
    """A layout that lost."""

    layout: str
    context: int
    full_contexts: int
    gain: str
    options: str  # that ask for it


@dataclass(frozen=True)
class SettingOrigin:
    """Where a value was given."""

    setting: str  # an option, a sampling default, or an engine flag with its values
    value: str
    origin: str


@dataclass(frozen=True)
class ModelPlan:
    name: str
    engine: EngineName
    context: int
    replicas: tuple[ReplicaPlan, ...]
    reasons: tuple[str, ...]  # a sentence for each choice
    alternatives: tuple[Alternative, ...] = ()
    origins: tuple[SettingOrigin, ...] = ()
    replica_bounds: tuple[int, int] | None = (
        None  # the least and most replicas, where load sets the count
    )
    on_demand: bool = False

    @property
    def full_contexts(self) -> int:
        return sum(int(replica.full_contexts) for replica in self.replicas)


@dataclass(frozen=True)
class Plan:
    inventory: Inventory
    models: tuple[ModelPlan, ...]
    unused: Mapping[str, str]  # device id -> why
    warnings: tuple[str, ...]
