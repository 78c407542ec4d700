"""The CPU and devices of a machine, real or described, and the conventions for naming them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from berth.utils.units import format_ranges

HARDWARE_FILE_VERSION = 1
# Each vendor's native driver stack. Vulkan can reach the devices of any vendor.
VENDOR_BACKENDS = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu", "apple": "metal"}
_BACKEND_ALIASES = {"hip": "rocm", "sycl": "xpu", "mtl": "metal", "mps": "metal"}
_VENDOR_PATTERNS = {
    "nvidia": "nvidia|geforce|tesla|quadro|rtx",
    "amd": "amd|radeon|instinct",
    "intel": "intel",
    "apple": "apple",
}
_DEVICE_NAME = re.compile(r"([a-z]+):?([0-9]{1,6})?(\.[0-9]{1,3})?", re.IGNORECASE | re.ASCII)


def normalize_backend(name: str) -> str:
    """Return Berth's name for a back end, such as `rocm` for `HIP`."""
    return _BACKEND_ALIASES.get(name.lower(), name.lower())


@lru_cache(maxsize=2**15)  # The planner asks for the back end of each device many times.
def parse_device_name(name: str) -> tuple[str, int | None]:
    """Return the back end and index in `cuda:1`, `cuda:1.0` or `ROCm1`, or else `("", None)`."""
    if not (match := _DEVICE_NAME.fullmatch(name)):
        return "", None
    return normalize_backend(match[1]), int(match[2]) if match[2] else None


def infer_vendor(backend: str, product: str) -> str:
    """Return the vendor that a back end or a product name implies, or "" for an unknown GPU."""
    by_backend = (vendor for vendor, native in VENDOR_BACKENDS.items() if native == backend)
    by_name = (
        v for v, text in _VENDOR_PATTERNS.items() if re.search(rf"(?i)\b({text})\b", product)
    )
    return next(by_backend, "") or next(by_name, "")


def matches_accelerator_type(product: str, accelerator_type: str) -> bool:
    """Whether a product is of one of Ray's accelerator types.

    Whole words are compared, so `L4` does not match an L40S, and `A100-80G` matches an
    A100-SXM4-80GB.
    """

    def split_words(text: str) -> set[str]:
        text = re.sub(r"(?<=[0-9])gb\b", "g", text.lower())
        return set(re.findall("[a-z0-9]+", re.sub(r"\ba10g\b", "a10", text)))

    required = split_words(accelerator_type) - set(VENDOR_BACKENDS)
    return bool(required) and required <= split_words(product)


@dataclass(frozen=True)
class Links:
    """A device's place in the interconnect, from the fastest level to the slowest.

    Two devices are connected at a level if they have the same label there.

    Attributes:
        fabric: NVLink or xGMI.
        switch: One PCIe switch.
        root_port: Several PCIe switches under one root port.
        host_bridge: One PCIe host bridge.
        numa_node: One NUMA node.
    """

    fabric: str | None = None
    switch: str | None = None
    root_port: str | None = None
    host_bridge: str | None = None
    numa_node: str | None = None


@dataclass(frozen=True)
class Device:
    """One accelerator, or one MIG instance or partition of it.

    Attributes:
        id: `cuda:2` has the driver's own index, whatever the visibility masks. `cuda:2.0` is a
            MIG instance of it.
        name: The product name.
        memory_bytes: The total memory, less what the driver reserves.
        shared_memory: Whether the device allocates from the host's memory.
        architecture: The compilation target, such as `sm_90` or `gfx1151`.
        aliases: llama.cpp's names for the device, under the inherited masks.
        other_names: The product name as other drivers report it.
        mask_entry: What selects the device in a child process's mask, or None if that is unknown.
        hidden_by: A clause that says why this process may not use the device, or None.
        node: The name of the device's node, on a cluster.
    """

    id: str
    name: str
    memory_bytes: int
    free_bytes: int
    integrated: bool = False
    shared_memory: bool = False
    architecture: str | None = None
    uuid: str | None = None
    pci_address: str | None = None
    links: Links = Links()
    aliases: tuple[str, ...] = ()
    other_names: tuple[str, ...] = ()
    mask_entry: str | None = None
    hidden_by: str | None = None
    node: str | None = None

    @property
    def label(self) -> str:
        """The id, preceded by the node on a cluster."""
        return f"{self.node}/{self.id}" if self.node else self.id

    @property
    def backend(self) -> str:
        return parse_device_name(self.id)[0]

    @property
    def vendor(self) -> str:
        return infer_vendor(self.backend, self.name)

    @property
    def is_slice(self) -> bool:
        """Whether this is a MIG instance."""
        return (self.uuid or "").startswith("MIG-")

    @property
    def card_id(self) -> str:
        """The id of the whole GPU, which differs from `id` for a MIG instance."""
        return self.id.partition(".")[0]

    @property
    def compute_capability(self) -> int | None:
        """NVIDIA's compute capability, as 90 for 9.0, or None for another vendor."""
        match = re.fullmatch(r"sm_([0-9]{2,3})", self.architecture or "")
        return int(match[1]) if match else None


@dataclass(frozen=True)
class NumaNode:
    """A NUMA node. `cpus` has one hardware thread for each of its usable cores."""

    id: int
    cpus: tuple[int, ...]
    memory_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class Cpu:
    """The cores and host memory within this process's affinity mask and cgroup limits.

    Under a CPU quota, `cores` may be fewer than the NUMA `nodes` list.
    """

    cores: int
    memory_bytes: int
    free_bytes: int
    name: str = "CPU"
    instruction_sets: tuple[str, ...] = ()
    nodes: tuple[NumaNode, ...] = ()


@dataclass(frozen=True)
class Inventory:
    """The hardware of one machine.

    Attributes:
        devices: The accelerators that this process may use.
        hidden: Those that it may not use. Each has `hidden_by`.
        warnings: Problems that were found while probing or reading the hardware.
        listings: For each llama-server that was asked, a map from its device names to device ids.
    """

    cpu: Cpu
    devices: tuple[Device, ...] = ()
    hidden: tuple[Device, ...] = ()
    warnings: tuple[str, ...] = ()
    listings: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the content of a hardware file, which `--hardware` can read back."""
        return {
            "version": HARDWARE_FILE_VERSION,
            "cpu": _cpu_to_json(self.cpu),
            "devices": [_device_to_json(device) for device in self.devices],
            "hidden": [_device_to_json(device) for device in self.hidden],
            "warnings": list(self.warnings),
        }


def _cpu_to_json(cpu: Cpu) -> dict[str, Any]:
    content = {"cores": cpu.cores, **_memory_to_json(cpu), "name": cpu.name}
    nodes = [{"id": n.id, "cpus": format_ranges(n.cpus), **_memory_to_json(n)} for n in cpu.nodes]
    optional = _omit_unknown(instruction_sets=list(cpu.instruction_sets))
    return {**content, **optional, "numa_nodes": nodes}


def _device_to_json(device: Device) -> dict[str, Any]:
    links = _omit_unknown(
        fabric=device.links.fabric,
        switch=device.links.switch,
        root_port=device.links.root_port,
        host_bridge=device.links.host_bridge,
        numa_node=device.links.numa_node,
    )
    return _omit_unknown(
        id=device.id,
        name=device.name,
        **_memory_to_json(device),
        integrated=device.integrated,
        shared_memory=device.shared_memory,
        architecture=device.architecture,
        uuid=device.uuid,
        pci_address=device.pci_address,
        links=links,
        aliases=list(device.aliases),
        other_names=list(device.other_names),
        hidden_by=device.hidden_by,
        node=device.node,
    )


def _memory_to_json(part: Cpu | NumaNode | Device) -> dict[str, int]:
    return {"memory_bytes": part.memory_bytes, "free_bytes": part.free_bytes}


def _omit_unknown(**content: object) -> dict[str, Any]:
    return {key: value for key, value in content.items() if value not in (None, [], {})}
