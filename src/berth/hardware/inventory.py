"""A machine's processors and memory, real or described."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from berth.utils.units import format_ranges

# The driver stack that each vendor's own tools use. Vulkan reaches them all.
VENDOR_BACKENDS = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu", "apple": "metal"}
_BACKEND_SPELLINGS = {"hip": "rocm", "sycl": "xpu", "mtl": "metal", "mps": "metal"}
_VENDOR_WORDS = {
    "nvidia": "nvidia|geforce|tesla|quadro|rtx",
    "amd": "amd|radeon|instinct",
    "intel": "intel",
    "apple": "apple",
}
_DEVICE_NAME = re.compile(r"([a-z]+):?([0-9]{1,6})?(\.[0-9]{1,3})?", re.IGNORECASE | re.ASCII)


def normalize_backend(word: str) -> str:
    return _BACKEND_SPELLINGS.get(word.lower(), word.lower())


def parse_device_name(name: str) -> tuple[str, int | None]:
    """The back end and number in `cuda:1`, `cuda:1.0` or llama.cpp's `ROCm1`."""
    match = _DEVICE_NAME.fullmatch(name)
    return (
        (normalize_backend(match[1]), int(match[2]) if match[2] else None) if match else ("", None)
    )


def infer_vendor(backend: str, product: str) -> str:
    """Empty if neither tells. Such a device is still a GPU."""
    by_backend = (vendor for vendor, own in VENDOR_BACKENDS.items() if own == backend)
    by_name = (v for v, words in _VENDOR_WORDS.items() if re.search(rf"(?i)\b({words})\b", product))
    return next(by_backend, "") or next(by_name, "")


def matches_accelerator_type(product: str, accelerator_type: str) -> bool:
    """By Ray's names, word for word: `L4` is no L40S, and `A100-80G` is an A100-SXM4-80GB."""

    def words(text: str) -> set[str]:
        text = re.sub(r"(?<=[0-9])gb\b", "g", text.lower())
        return set(re.findall("[a-z0-9]+", re.sub(r"\ba10g\b", "a10", text)))

    wanted = words(accelerator_type) - set(VENDOR_BACKENDS)
    return bool(wanted) and wanted <= words(product)


@dataclass(frozen=True)
class Links:
    """From the fastest level to the slowest. Devices with the same label are joined at it."""

    fabric: str | None = None  # NVLink or xGMI
    switch: str | None = None
    root_port: str | None = None  # several switches
    host_bridge: str | None = None
    numa_node: str | None = None


@dataclass(frozen=True)
class Device:
    id: str  # `cuda:2` is the driver's own number, whatever the masks; `cuda:2.0` is a MIG slice
    name: str
    memory_bytes: int  # less what the driver reserves
    free_bytes: int
    integrated: bool = False
    shared_memory: bool = False  # what it takes, the host loses
    architecture: str | None = None  # `sm_90`, `gfx1151`
    uuid: str | None = None
    pci_address: str | None = None
    links: Links = Links()
    aliases: tuple[str, ...] = ()  # llama.cpp's names, under the inherited masks
    other_names: tuple[str, ...] = ()  # the product, as other drivers call it
    mask_entry: str | None = None  # selects it in a child's mask; None if that is not known
    hidden_by: str | None = None  # why this process may not use it
    node: str | None = None  # on a cluster

    @property
    def label(self) -> str:
        return f"{self.node}/{self.id}" if self.node else self.id

    @property
    def backend(self) -> str:
        return parse_device_name(self.id)[0]

    @property
    def vendor(self) -> str:
        return infer_vendor(self.backend, self.name)

    @property
    def is_slice(self) -> bool:
        return (self.uuid or "").startswith("MIG-")

    @property
    def card_id(self) -> str:
        return self.id.partition(".")[0]

    @property
    def compute_capability(self) -> int | None:
        """NVIDIA's, as 90 for 9.0."""
        match = re.fullmatch(r"sm_([0-9]{2,3})", self.architecture or "")
        return int(match[1]) if match else None


@dataclass(frozen=True)
class NumaNode:
    id: int
    cpus: tuple[int, ...]  # one hardware thread of each usable core
    memory_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class Cpu:
    """Within the affinity mask and cgroup limits. A quota may leave fewer cores than nodes list."""

    cores: int
    memory_bytes: int
    free_bytes: int
    name: str = "CPU"
    instruction_sets: tuple[str, ...] = ()
    nodes: tuple[NumaNode, ...] = ()


@dataclass(frozen=True)
class Inventory:
    cpu: Cpu
    devices: tuple[Device, ...] = ()
    hidden: tuple[Device, ...] = ()
    warnings: tuple[str, ...] = ()
    # For each llama-server that was asked: its name for a device -> the id.
    listings: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        cpu = _given(asdict(self.cpu))
        nodes = [node | {"cpus": format_ranges(node["cpus"])} for node in cpu.pop("nodes", ())]
        return {
            "cpu": cpu | {"numa_nodes": nodes},
            "devices": [_device_json(device) for device in self.devices],
            "hidden": [_device_json(device) for device in self.hidden],
            "warnings": list(self.warnings),
        }


def _device_json(device: Device) -> dict[str, Any]:
    return _given(asdict(device) | {"links": _given(asdict(device.links)), "mask_entry": None})


def _given(content: dict[str, Any]) -> dict[str, Any]:
    present = {key: value for key, value in content.items() if value not in (None, (), {})}
    return {k: list(value) if isinstance(value, tuple) else value for k, value in present.items()}
