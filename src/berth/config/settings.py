"""Runtime settings: where and how a model runs on this machine. None means "choose for me"."""

import ipaddress
from dataclasses import dataclass, field
from typing import Literal

from berth.config.flags import Flags
from berth.config.ray_options import RayOptions
from berth.protocol.limits import RequestLimits

EngineName = Literal["builtin", "vllm", "llamacpp"]
ENGINE_NAMES = ("builtin", "vllm", "llamacpp")
Precision = Literal["float32", "int8", "int4"]  # of the built-in engine on a CPU

ENGINE_TITLES: dict[EngineName, str] = {
    "builtin": "the built-in engine",
    "vllm": "vLLM",
    "llamacpp": "llama.cpp",
}


@dataclass(frozen=True)
class DeploymentConfig:
    engine: EngineName | None = None
    engine_paths: tuple[str, ...] = ()
    engine_args: Flags = field(default_factory=Flags)
    backend: str | None = None
    preferred_backend: str | None = None  # where there is a choice
    devices: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    spread: bool = False  # one replica takes all of `devices`
    replicas: int | None = None
    min_replicas: int | None = None
    max_replicas: int | None = None  # given whenever the count follows the load
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None
    context: int | None = None
    own_context: bool = False  # the model's, and nothing shorter
    concurrency: int | None = None
    threads: int | None = None
    precision: str | None = None
    executor: str | None = None
    kv_tokens: int | None = None
    speculation: str | None = None
    ray_options: RayOptions = field(default_factory=RayOptions)
    splits_reasoning: bool = False
    on_demand: bool = False
    pinned: bool = False
    idle_seconds: float | None = None
    from_model_list: bool = False  # in a file of several, which may hold more than fit
    uses_beam_search: bool = False
    leave_headroom: bool = False  # it leaves room for models that come later


@dataclass(frozen=True)
class ServerConfig(RequestLimits):
    """What is true of the whole server. Each field is named after its option."""

    host: str = "127.0.0.1"
    port: tuple[int, ...] = (8000,)
    grpc_port: int | Literal["off"] | None = None
    api_key: tuple[str, ...] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    allow_anonymous: bool = False
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    max_loaded: int | None = None
    env_file: tuple[str, ...] = ()
    max_queue: int = 256
    client_seconds: float = 60
    start_seconds: float = 900
    stall_seconds: float = 60
    drain_seconds: float = 30
    ray: str | None = None
    ray_seconds: float = 60

    @property
    def accepted_keys(self) -> list[str]:
        """Any of which a client needs."""
        return [*self.api_key, *filter(None, [self.admin_key])] if self.api_key else []

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
