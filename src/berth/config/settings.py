"""Every option, declared once as a field.

A field's annotation says how its value is written and where it may be given, and its docstring is
its help. `berth.config.options` derives the flag, the `BERTH_*` variable, the file key and the
JSON Schema from the field, so adding an option means adding one field here.

The limits on one request are the exception: they are the fields of `RequestLimits`, because the
HTTP layer enforces them without importing the configuration.

The classes are plain dataclasses. Each value is validated once, where it is given, so the planner
can copy a configuration with `dataclasses.replace` at no further cost.
"""

import enum
import ipaddress
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import Field

from berth.config import syntax
from berth.config.flags import Flags
from berth.config.ray_options import RayOptions
from berth.config.syntax import choice, count
from berth.protocol.limits import RequestLimits

# Each name is a package under `berth.engines`. They are listed here because `--engine` needs them.
ENGINE_NAMES = ("builtin", "vllm", "llamacpp")
DOCUMENT_SUFFIXES = (".yaml", ".yml", ".json")


class OptionScope(enum.Flag):
    """Where an option may be given, if that differs from the usual.

    Usually an option is a flag, a variable and a deployment key, and a model's option is also a
    field of a load request.
    """

    COMMON = enum.auto()
    """It is on the first screen of `--help`."""
    IN_RECIPE = enum.auto()
    """A recipe may set it, because it does not depend on the machine."""
    NOT_IN_FILES = enum.auto()
    """Neither a recipe nor a deployment may set it."""
    NEEDS_TRUST = enum.auto()
    """A file may set it only under `--trust-files`."""
    STARTUP_ONLY = enum.auto()
    """A load request may not set it."""


@dataclass(frozen=True)
class Alias:
    """Marks an option as another server's spelling of the option `target`."""

    target: str
    engine: str | None = None
    """The engine that giving the option selects."""
    spread: bool = False
    """Whether one replica takes all of the listed devices."""
    auto_value: object = None
    """The other server's way to write `auto`."""


_Count = Annotated[int | None, count(maximum=16384)]
_Devices = Annotated[tuple[str, ...], syntax.DEVICES]
_Flags = Annotated[Flags, syntax.ENGINE_FLAGS]
_Keys = Annotated[tuple[str, ...], syntax.KEYS, OptionScope.NOT_IN_FILES]
_Key = Annotated[str | None, syntax.KEY, OptionScope.NOT_IN_FILES]
_Paths = Annotated[tuple[str, ...], syntax.PATHS, OptionScope.NEEDS_TRUST]
_Switch = Annotated[bool, syntax.SWITCH]
_Seconds = Annotated[float, syntax.SECONDS]
# Its JSON Schema lists no names, so that a version 1 file that writes `INT8` stays valid.
_PRECISIONS = replace(
    choice("TYPE", "stored", "mixed", "float32", "bfloat16", "float16", "int8", "int4"), schema=None
)
_COMMON_IN_RECIPE = OptionScope.COMMON | OptionScope.IN_RECIPE


@dataclass(frozen=True)
class ModelOptions:
    """The options that apply to each model. None leaves the choice to the planner."""

    devices: Annotated[_Devices, Field(alias="device"), _COMMON_IN_RECIPE] = ()
    """Devices that models may run on, such as cpu, 0-3, cuda:1 or integrated."""
    excluded: Annotated[_Devices, Field(alias="exclude_device")] = ()
    """Devices that models must not run on."""
    engine: Annotated[str | None, choice("ENGINE", *ENGINE_NAMES), _COMMON_IN_RECIPE] = None
    """The inference engine that runs the model."""
    engine_paths: Annotated[_Paths, Field(alias="engine_path"), OptionScope.STARTUP_ONLY] = ()
    """A vllm or llama-server program, or its folder, to use instead of those that Berth finds."""
    engine_args: Annotated[_Flags, OptionScope.IN_RECIPE] = field(default_factory=Flags)
    """Extra command-line flags for vLLM or llama-server, in one quoted string."""
    drop_flags: Annotated[tuple[str, ...], syntax.FLAG_NAMES, OptionScope.NOT_IN_FILES] = ()
    """Engine flags to ignore when a recipe or deployment sets them."""
    trust_files: Annotated[_Switch, OptionScope.NOT_IN_FILES, OptionScope.STARTUP_ONLY] = False
    """Let recipes and deployments set any engine flag, run programs and open addresses."""
    backend: Annotated[str | None, syntax.BACKEND, OptionScope.IN_RECIPE] = None
    """The driver stack to run on: cpu, cuda, rocm, xpu, metal or vulkan."""
    replicas: Annotated[_Count, OptionScope.COMMON] = None
    """Number of copies of each model. By default, as many as fit."""
    min_replicas: Annotated[int | None, count(0, 16384), OptionScope.STARTUP_ONLY] = None
    """Minimum number of replicas when autoscaling with --ray."""
    max_replicas: Annotated[_Count, OptionScope.STARTUP_ONLY] = None
    """Maximum number of replicas when autoscaling with --ray."""
    tensor_parallel: _Count = None
    """Tensor parallel size: the number of GPUs that each layer is split across."""
    pipeline_parallel: _Count = None
    """Pipeline parallel size: the number of stages that the layers are divided into."""
    context: Annotated[int | None, count(minimum=2), _COMMON_IN_RECIPE] = None
    """Maximum number of tokens in a prompt and its output together, such as 4096 or 32k."""
    concurrency: _Count = None
    """Number of full-length requests that a model's KV caches must hold at once."""
    threads: Annotated[int | None, count(maximum=512)] = None
    """Number of CPU threads for each replica."""
    precision: Annotated[str | None, _PRECISIONS, _COMMON_IN_RECIPE] = None
    """The weights' type. On a CPU, auto is int8, or stored or mixed for a quantized model."""
    executor: Annotated[str | None, choice("EXECUTOR", "cpu", "torch")] = None
    """Whether the built-in engine computes with its own CPU kernels or with PyTorch."""
    kv_tokens: Annotated[int | None, count()] = None
    """Size of the KV cache of each built-in engine replica, in tokens."""
    kv_precision: Annotated[str | None, choice("TYPE", "float16", "int8")] = None
    """The KV cache's type, on the CPU kernels or llama.cpp. int8 takes about half the memory."""
    saved_states: Annotated[int | None, count(0, 16384)] = None
    """Number of recurrent states that a built-in replica of a hybrid model caches for prefixes."""
    speculation: Annotated[str | None, choice("MODE", "off")] = None
    """Speculative decoding, which the built-in engine uses on a CPU. Off also disables --draft."""
    draft: Annotated[str | None, syntax.MODEL, OptionScope.IN_RECIPE, OptionScope.STARTUP_ONLY] = (
        None
    )
    """A small model with the same vocabulary, which drafts tokens for speculative decoding."""
    draft_precision: Annotated[
        str | None, choice("TYPE", "int8", "int4"), OptionScope.IN_RECIPE
    ] = None
    """The type of the draft model's weights. Auto is int8, or stored for a quantized model."""
    splits_reasoning: Annotated[_Switch, Field(alias="split_reasoning"), OptionScope.IN_RECIPE] = (
        False
    )
    """Return the model's <think> text in reasoning_content instead of content."""
    escape_special_tokens: Annotated[_Switch, OptionScope.IN_RECIPE] = False
    """Read a special token's name in a message as plain text, on every API and for every client."""
    truncate_embeddings: Annotated[_Switch, OptionScope.IN_RECIPE] = False
    """Cut a text that is too long to embed down to the context, instead of refusing it."""
    on_demand: Annotated[_Switch, OptionScope.STARTUP_ONLY] = False
    """Load a model at its first request, and unload it when it is idle."""
    pinned: _Switch = False
    """Keep the model loaded until it is explicitly unloaded."""
    idle_seconds: Annotated[float | None, syntax.SECONDS] = None
    """Unload a model after it has been idle this long. With --on-demand, the default is 300."""


@dataclass(frozen=True)
class DeploymentConfig(ModelOptions):
    """Where and how one model runs: its merged options, and the settings that have no option."""

    preferred_backend: str | None = None
    """A recipe's backend, which is used only where it is available."""
    spread: bool = False
    """Whether one replica takes all of `devices`."""
    own_context: bool = False
    """Whether the context must be the model's full length, and may not be shortened to fit."""
    ray_options: RayOptions = field(default_factory=RayOptions)
    from_model_list: bool = False
    """Whether the model comes from a file of several, which may list more than fit at once."""
    num_beams: int = 1
    """The beam width in the recipe's sampling defaults."""
    engine_variables: tuple[str, ...] = ()
    """The names of the inherited environment variables that set an engine's flags."""
    leave_headroom: bool = False
    """Whether to leave memory free for models that are loaded later."""

    @property
    def uses_beam_search(self) -> bool:
        return self.num_beams > 1


@dataclass(frozen=True)
class LemonadeAliases:
    """Lemonade's spellings of the model options. Each is rewritten to its target when read."""

    llamacpp: Annotated[str, syntax.BACKEND, Alias("backend", "llamacpp", auto_value="system")]
    """Run on llama.cpp with this backend, like --engine llamacpp --backend BACKEND."""
    llamacpp_device: Annotated[_Devices, Alias("device", "llamacpp", spread=True)]
    """Run one llama.cpp replica that is spread over all of these devices."""
    llamacpp_args: Annotated[_Flags, Alias("engine_args", "llamacpp")]
    """Run on llama.cpp with these flags, like --engine llamacpp --engine-args FLAGS."""
    ctx_size: Annotated[int, count(minimum=-1), Alias("context", auto_value=-1)]
    """The same as --context, except that 0 means the model's full length and -1 means auto."""


@dataclass(frozen=True)
class LimitOptions(RequestLimits):
    """The limits on one request, with those on waiting requests and idle clients."""

    max_queue: Annotated[int, count(minimum=0)] = 256
    """Maximum number of requests that may wait for one model."""
    client_seconds: _Seconds = 60
    """How long a client may neither send nor read before it is disconnected."""


@dataclass(frozen=True)
class ServerConfig(LimitOptions):
    """The options that apply to the whole server."""

    host: Annotated[str, syntax.ADDRESS, OptionScope.COMMON] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[tuple[int, ...], syntax.PORTS, OptionScope.COMMON] = (8000,)
    """The port to listen on, a range such as 6001-6008, or 0 for any free port."""
    grpc_port: Annotated[int | Literal["off"] | None, syntax.PORT_OR_OFF] = None
    """The gRPC port, or off. The default is 8001 if a speech model is served and it is free."""
    api_key: Annotated[_Keys, OptionScope.COMMON] = field(default=(), repr=False)
    """A key that clients must send on every route except the health checks."""
    admin_key: _Key = field(default=None, repr=False)
    """A key that clients must send to add a model or to change a model's options."""
    allow_anonymous: Annotated[_Switch, OptionScope.NEEDS_TRUST] = False
    """Allow listening on an address other than loopback without an API key."""
    allow_host: Annotated[tuple[str, ...], syntax.HOSTS, OptionScope.NEEDS_TRUST] = ()
    """A public host name that clients may use to reach this server."""
    allow_origin: Annotated[tuple[str, ...], syntax.ORIGINS, OptionScope.NEEDS_TRUST] = ()
    """A web origin whose pages may call this server (CORS)."""
    strict_requests: _Switch = False
    """Refuse a request that has an unknown or unusable field, instead of ignoring the field."""
    max_loaded: _Count = None
    """Maximum number of models that are loaded at once."""
    env_file: _Paths = ()
    """A file of NAME=value environment variables for the engines and for `berth run`'s command."""
    start_seconds: _Seconds = 900
    """How long a starting engine may show no progress before it is treated as failed."""
    stall_seconds: _Seconds = 60
    """How long an engine with requests may produce nothing before it is restarted."""
    drain_seconds: _Seconds = 30
    """How long to wait for requests in flight after SIGTERM."""
    ray: Annotated[str | None, syntax.ADDRESS, OptionScope.NOT_IN_FILES] = None
    """Run the replicas on the Ray cluster at this address, or give auto to find the cluster."""
    ray_seconds: _Seconds = 60
    """How long to wait for Ray to respond, or to find resources for a replica."""

    @property
    def accepted_keys(self) -> list[str]:
        """The keys that admit a client. The list is empty if clients need no key."""
        return [*self.api_key, *filter(None, [self.admin_key])] if self.api_key else []

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach `host`."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
