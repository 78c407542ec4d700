"""Reading `--hardware`: a file that `berth devices --json` wrote, or a line that names GPUs."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from berth.errors import InputError
from berth.hardware.catalog import MAX_DEVICES, lookup_architecture, make_default_cpu, parse_spec
from berth.hardware.inventory import (
    HARDWARE_FILE_VERSION,
    Cpu,
    Device,
    Inventory,
    Links,
    NumaNode,
    parse_device_name,
)
from berth.utils.files import read_json, validate_file
from berth.utils.units import GIB, MIB, parse_ranges
from berth.utils.validation import JsonSection, reject_bool


def _check_is_bytes(size_bytes: int) -> int:
    if size_bytes < MIB:
        raise ValueError(f"{size_bytes} is too small. The unit is bytes, so 24 GiB is {24 * GIB}")
    return size_bytes


def _check_device_id(text: str) -> str:
    backend, index = parse_device_name(text)
    if backend in ("", "cpu") or (index is None and backend != "metal"):
        raise ValueError("should be a backend and a number, such as cuda:0 or Vulkan0")
    return text


_Count = Annotated[int, Field(ge=1, le=2**20), BeforeValidator(reject_bool)]
_Bytes = Annotated[int, Field(ge=0, lt=2**60), BeforeValidator(reject_bool)]
_CpuList = Annotated[list[int], BeforeValidator(lambda text: parse_ranges(str(text)))]


class _Versioned(JsonSection):
    version: _Count = 1


class _Section(BaseModel):
    """An object in a hardware file. Unknown keys are kept, so that a warning can name them."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, str_strip_whitespace=True)


class _MemorySection(_Section):
    memory_bytes: Annotated[_Bytes, AfterValidator(_check_is_bytes)]
    free_bytes: _Bytes | None = None

    def total_and_free(self, subject: str) -> tuple[int, int]:
        free_bytes = self.memory_bytes if self.free_bytes is None else self.free_bytes
        if free_bytes > self.memory_bytes:
            raise ValueError(f"{subject} has more free_bytes than memory_bytes")
        return self.memory_bytes, free_bytes


class _NumaSection(_MemorySection):
    id: int = Field(ge=0)
    cpus: _CpuList = Field(min_length=1)


class _CpuSection(_MemorySection):
    cores: _Count
    name: str = "CPU"
    instruction_sets: tuple[str, ...] = ()
    numa_nodes: list[_NumaSection] = []
    slow_cores: Annotated[int, Field(ge=0, le=2**20), BeforeValidator(reject_bool)] = 0

    def to_cpu(self) -> Cpu:
        nodes = tuple(
            NumaNode(node.id, tuple(node.cpus), *node.total_and_free(f"NUMA node {node.id}"))
            for node in self.numa_nodes
        )
        cpus = [cpu for node in nodes for cpu in node.cpus]
        if len({node.id for node in nodes}) < len(nodes) or len(set(cpus)) < len(cpus):
            raise ValueError("two numa_nodes have the same id, or the same CPU")
        memory, slow_cores = self.total_and_free("cpu"), self.slow_cores or None
        return Cpu(self.cores, *memory, self.name, self.instruction_sets, nodes, slow_cores)


class _LinksSection(_Section):
    fabric: str | None = None
    switch: str | None = None
    root_port: str | None = None
    host_bridge: str | None = None
    numa_node: str | None = None


class _DeviceSection(_MemorySection):
    id: Annotated[str, AfterValidator(_check_device_id)]
    name: str = Field(min_length=1)
    integrated: bool = False
    shared_memory: bool | None = None
    architecture: str | None = None
    uuid: str | None = None
    pci_address: str | None = None
    links: _LinksSection = _LinksSection()
    aliases: tuple[str, ...] = ()
    other_names: tuple[str, ...] = ()

    def to_device(self, cpu: Cpu) -> Device:
        # An integrated GPU that is larger than its host has its own memory, set aside at boot.
        looks_shared = self.integrated and self.memory_bytes <= 1.1 * cpu.memory_bytes
        is_mig = (self.uuid or "").startswith("MIG-")
        return Device(
            self.id,
            " ".join(self.name.split()),  # GPUs are grouped by name, and pasted spaces vary.
            *self.total_and_free(self.id),
            integrated=self.integrated,
            shared_memory=looks_shared if self.shared_memory is None else self.shared_memory,
            architecture=self.architecture or lookup_architecture(self.name),
            uuid=self.uuid,
            pci_address=self.pci_address,
            links=Links(**self.links.model_dump(include=set(_LinksSection.model_fields))),
            aliases=self.aliases,
            other_names=self.other_names,
            mask_entry=self.uuid if is_mig else str(parse_device_name(self.id)[1] or 0),
        )


class _HardwareFile(_Section):
    version: Any = None
    cpu: _CpuSection | None = None
    devices: list[_DeviceSection] = Field(max_length=MAX_DEVICES)
    # These two are ignored, because they were true only of the process that wrote the file.
    hidden: Any = None
    warnings: Any = None


def load_hardware(hardware: str) -> Inventory:
    """Read a value of `--hardware`: the path of a hardware file, or a line such as `4xH100`."""
    path = Path(hardware).expanduser()
    is_file = os.path.exists(path) and not path.is_dir()  # noqa: PTH110 (Path raises if too long)
    if is_file or "/" in hardware or hardware.lower().endswith(".json"):
        return read_hardware_file(path)
    return parse_spec(hardware)


def read_hardware_file(path: Path) -> Inventory:
    content = read_json(path)
    # The version is checked first, since a later format may have changed any of the keys.
    if (version := validate_file(_Versioned, content, path).version) > HARDWARE_FILE_VERSION:
        raise InputError(
            f"{path} is a hardware file of version {version}, and this Berth reads version "
            f"{HARDWARE_FILE_VERSION}. Upgrade Berth, or write the file again with this Berth's "
            "`berth devices --json`.",
            code="unsupported_version",
        )
    file = validate_file(_HardwareFile, content, path)
    try:
        device_bytes = [device.memory_bytes for device in file.devices]
        cpu = file.cpu.to_cpu() if file.cpu else make_default_cpu(device_bytes)
        devices = tuple(device.to_device(cpu) for device in file.devices)
        ids = Counter((*parse_device_name(d.id), d.id.partition(".")[2]) for d in devices)
        for (backend, index, _), count in ids.items():
            if count > 1:
                raise ValueError(f"{count} devices have the id {backend}:{index}")
    except ValueError as error:
        raise InputError(f"{path}: {error}.", code="file_invalid") from error
    unknown = ", ".join(map(repr, dict.fromkeys(_find_unknown_keys(file))))
    warnings = (f"{path} has unknown keys, which Berth ignores: {unknown}.",) if unknown else ()
    return Inventory(cpu, devices, warnings=warnings)


def _find_unknown_keys(content: object) -> Iterator[str]:
    if isinstance(content, _Section):
        yield from content.model_extra or {}
        content = [getattr(content, name) for name in type(content).model_fields]
    if isinstance(content, list):
        for item in content:
            yield from _find_unknown_keys(item)
