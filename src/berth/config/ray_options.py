"""The settings of a Ray Serve LLM config that Berth has no option for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Ray gives a node with GPUs a resource such as `accelerator_type:H100`.
ACCELERATOR_PREFIX = "accelerator_type:"


@dataclass(frozen=True)
class RayOptions:
    """What one `LLMConfig` asks of Ray. It is empty for a model from any other source."""

    devices: tuple[str, ...] = ()
    """The device selectors that the config's CPU and GPU fields amount to."""
    no_device_message: str = ""
    """The error to report if those selectors match no device."""
    resources: Mapping[str, float] = field(default_factory=dict)
    """Each replica's Ray resources, other than CPU and GPU."""
    single_node: bool = False
    runtime_env: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """It is left out of the repr because it may hold access tokens."""
    deployment: Mapping[str, Any] = field(default_factory=dict)
    """Deployment options that are passed to Ray Serve unchanged."""
    autoscaling: Mapping[str, Any] = field(default_factory=dict)
    """Ray Serve's autoscaling options, except the minimum and maximum number of replicas."""
    max_queue: int | None = None

    @property
    def is_from_ray(self) -> bool:
        """Whether the model was configured by an `LLMConfig`, which always implies devices."""
        return bool(self.devices)

    @property
    def env_vars(self) -> Mapping[str, str]:
        variables: Mapping[str, str] = self.runtime_env.get("env_vars", {})
        return variables
