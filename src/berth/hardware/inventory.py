"""The CPU and devices of a machine, real or described, and the conventions for naming them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from berth.utils.units import format_ranges
from berth.utils.validation import Json

HARDWARE_FILE_VERSION = 1
# Each vendor's native driver stack. Vulkan can reach the devices of any vendor.
VENDOR_BACKENDS = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu", "apple": "metal"}
_BACKEND_ALIASES = {"hip": "rocm", "sycl": "xpu", "mtl": "metal", "mps": "metal"}
_VENDOR_PATTERNS = {
    "nvidia": re.compile(r"(?i)\b(nvidia|geforce|tesla|quadro|rtx)\b"),
    "amd": re.compile(r"(?i)\b(amd|radeon|instinct)\b"),
    "intel": re.compile(r"(?i)\bintel\b"),
    "apple": re.compile(r"(?i)\bapple\b"),
}
_DEVICE_NAME = re.compile(r"([a-z]+):?([0-9]{1,6})?(\.[0-9]{1,3})?", re.IGNORECASE | re.ASCII)


def normalize_backend(name: str) -> str:
    """Return Berth's name for a backend, such as `rocm` for `HIP`."""
    return _BACKEND_ALIASES.get(name.lower(), name.lower())


@lru_cache(maxsize=2**15)  # Selectors parse the names of every device for each model.
def parse_device_name(name: str) -> tuple[str, int | None]:
    """Return the backend and index in `cuda:1`, `cuda:1.0` or `ROCm1`, or else `("", None)`."""
    if not (match := _DEVICE_NAME.fullmatch(name)):
        return "", None
    return normalize_backend(match[1]), int(match[2]) if match[2] else None


def infer_vendor(backend: str, product: str) -> str:
    """Return the vendor that a backend or a product name implies, or "" for an unknown GPU."""
    by_backend = (vendor for vendor, native in VENDOR_BACKENDS.items() if native == backend)
    by_name = (vendor for vendor, pattern in _VENDOR_PATTERNS.items() if pattern.search(product))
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

    @cached_property  # The planner reads it many times for each device.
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

    Under a CPU quota, `cores` may be fewer than the NUMA `nodes` list. Neither includes the
    `slow_cores`, which are efficiency cores that would delay the other threads.
    """

    cores: int
    memory_bytes: int
    free_bytes: int
    name: str = "CPU"
    instruction_sets: tuple[str, ...] = ()
    nodes: tuple[NumaNode, ...] = ()
    slow_cores: int | None = None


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

    def to_json(self) -> Json:
        """Return the content of a hardware file, which `--hardware` can read back.

        The keys are the field names of `Cpu`, `NumaNode`, `Device` and `Links`. Those names are
        public, in Python and in this format, and must not change.
        """
        cpu = asdict(self.cpu, dict_factory=_omit_unknown)
        nodes = [node | {"cpus": format_ranges(node["cpus"])} for node in cpu.pop("nodes", [])]
        return {
            "version": HARDWARE_FILE_VERSION,
            "cpu": cpu | {"numa_nodes": nodes},
            "devices": [_device_to_json(device) for device in self.devices],
            "hidden": [_device_to_json(device) for device in self.hidden],
            "warnings": list(self.warnings),
        }


def _device_to_json(device: Device) -> Json:
    content = asdict(device, dict_factory=_omit_unknown)
    content.pop("mask_entry", None)  # It is true only under this process's own masks.
    return content


def _omit_unknown(fields: Iterable[tuple[str, object]]) -> Json:
    """Build a JSON object from those of a dataclass's fields that have a value."""
    known = ((name, value) for name, value in fields if value not in (None, (), {}))
    return {name: list(value) if isinstance(value, tuple) else value for name, value in known}
