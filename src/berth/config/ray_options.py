"""What a Ray Serve LLM config asks for, beyond what Berth has an option for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ACCELERATOR_PREFIX = "accelerator_type:"  # of the resource that Ray gives a node for its cards


@dataclass(frozen=True)
class RayOptions:
    devices: tuple[str, ...] = ()  # the selectors that its CPU and GPU fields come to
    no_device_message: str = ""  # what to say where those match nothing
    resources: Mapping[str, float] = field(default_factory=dict)  # beside CPU and GPU
    single_node: bool = False
    runtime_env: Mapping[str, Any] = field(default_factory=dict, repr=False)  # it may hold tokens
    deployment: Mapping[str, Any] = field(default_factory=dict)  # Ray Serve's own options
    autoscaling: Mapping[str, Any] = field(default_factory=dict)  # likewise, bar the bounds
    max_queue: int | None = None

    @property
    def is_from_ray(self) -> bool:
        return bool(self.devices)

    @property
    def env_vars(self) -> Mapping[str, str]:
        variables: Mapping[str, str] = self.runtime_env.get("env_vars", {})
        return variables
