"""Plain data that describes a replica: the planner writes it, and an adapter makes a command."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.flags import Flags
from berth.config.ray_options import RayOptions
from berth.config.settings import ServerConfig
from berth.engines.base.install import DeviceBackend, EngineInstall
from berth.hardware.inventory import Device
from berth.protocol.chat_template import ChatTemplateInfo


@dataclass(frozen=True, order=True)
class ParallelConfig:
    """The tensor-parallel and pipeline-parallel sizes of one replica."""

    tensor: int = 1
    pipeline: int = 1

    @property
    def size(self) -> int:
        """The number of devices that the replica uses."""
        return self.tensor * self.pipeline

    def __str__(self) -> str:
        return f"TP{self.tensor}" + (f" x PP{self.pipeline}" if self.pipeline > 1 else "")


@dataclass(frozen=True)
class MemoryUsage:
    """The memory that a replica uses on one device. The field names are keys of `plan --json`."""

    weights_bytes: int
    overhead_bytes: int
    kv_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.overhead_bytes + self.kv_bytes


@dataclass(frozen=True)
class CachePool:
    """The part of `kv_bytes` for one kind of state. The field names are keys of `plan --json`."""

    kind: str  # such as full_attention, sliding_window or saved_states
    capacity: int
    unit: str  # what `capacity` counts: tokens, states or windows
    size_bytes: int


@dataclass(frozen=True)
class PlacementGroupSpec:
    """The resources that a replica requests from a Ray cluster."""

    bundles: tuple[Mapping[str, float], ...]  # One for each node that the replica spans.
    excluded_nodes: tuple[str, ...]  # Ids of nodes that have the resources but cannot run it.
    memory_bytes: int  # The replica's share of the host's memory.
    contexts: int  # The number of full contexts that its KV cache must hold.


@dataclass(frozen=True)
class ReplicaPlan:
    """Everything needed to start one replica, except the `Endpoint` that it gets at launch.

    Attributes:
        devices: In rank order. A CPU or a NUMA node counts as one device.
        context: The maximum length of a sequence, in tokens.
        cpus: The CPUs that the process is pinned to, if any.
        device_memory: The memory used on each of `devices`.
        host_bytes: Host memory used by a replica that runs on accelerators.
        spare_host_bytes: The replica's share of the host memory that no replica has reserved.
        full_contexts: How many sequences of `context` tokens the KV cache holds at once.
        max_num_seqs: The most sequences that the engine runs at once. Since a request has at least
            one, the gateway also sends the replica no more than this many requests at a time.
        flags: The user's engine flags, with those that the memory estimator chose.
        tuning_env: The environment variables that the memory estimator chose.
        cache_pools: The parts of the KV cache, if Berth chooses their sizes.
        command: With `env`, the result of `EngineAdapter.build_command`.
        placement_group: Set only on a Ray cluster.
    """

    device_backend: DeviceBackend
    devices: tuple[Device, ...]
    parallel: ParallelConfig
    context: int
    threads: int
    cpus: tuple[int, ...]
    device_memory: tuple[MemoryUsage, ...]
    host_bytes: int
    spare_host_bytes: int
    kv_tokens: int
    full_contexts: float
    max_num_seqs: int
    flags: Flags
    tuning_env: Mapping[str, str]
    cache_pools: tuple[CachePool, ...] = ()
    command: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    placement_group: PlacementGroupSpec | None = None

    @property
    def install(self) -> EngineInstall:
        return self.device_backend.install

    @property
    def backend(self) -> str:
        return self.device_backend.backend

    @property
    def engine(self) -> str:
        return self.install.engine

    @property
    def spans_nodes(self) -> bool:
        return self.placement_group is not None and len(self.placement_group.bundles) > 1

    @property
    def device_ids(self) -> list[str]:
        return ["cpu" if device.backend == "cpu" else device.id for device in self.devices]

    @property
    def memory(self) -> MemoryUsage:
        """The memory used on the replica's fullest device."""
        pairs = zip(self.device_memory, self.devices, strict=True)
        return max(pairs, key=lambda pair: pair[0].total_bytes / pair[1].memory_bytes)[0]


@dataclass(frozen=True)
class ServedModelConfig:
    """The settings of a served model that all of its replicas share."""

    names: tuple[str, ...]  # The first is the model's name in the plan, and the rest are aliases.
    checkpoint: Checkpoint
    sampling: Mapping[str, Any]  # Defaults for the fields that a request leaves out.
    ray_options: RayOptions
    splits_reasoning: bool = False
    truncates_embeddings: bool = False
    escapes_special_tokens: bool = False
    is_pinned: bool = False
    idle_seconds: float | None = None
    template: ChatTemplateInfo | None = None  # None if the chat template is missing or unknown.

    def max_queue(self, server: ServerConfig) -> int:
        """Return how many requests may wait. A Ray config overrides the server's limit."""
        own_limit = self.ray_options.max_queue
        return server.max_queue if own_limit is None else own_limit


@dataclass(frozen=True)
class LaunchCommand:
    """The command that starts a replica, without its port and API key."""

    command: list[str]
    env: Mapping[str, str]  # Applied on top of the inherited environment.
    notes: tuple[str, ...] = ()  # Shown among the plan's reasons.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Endpoint:
    """Where a running replica listens, and the API key that it requires."""

    port: int
    key: str
    host: str = "127.0.0.1"
