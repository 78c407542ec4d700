"""Reads `--hardware`. Its file is what `berth devices --json` writes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from berth.errors import InputError
from berth.hardware.catalog import MAX_DEVICES, lookup_architecture, make_default_cpu, parse_spec
from berth.hardware.inventory import Cpu, Device, Inventory, Links, NumaNode, parse_device_name
from berth.utils.files import read_json, validate_file
from berth.utils.units import GIB, MIB, parse_ranges


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _plausible(size_bytes: int) -> int:
    if size_bytes < MIB:
        raise ValueError(f"{size_bytes} is too small; it counts bytes, so 24 GiB is {24 * GIB}")
    return size_bytes


def _device_id(text: str) -> str:
    backend, number = parse_device_name(text)
    if backend in ("", "cpu") or (number is None and backend != "metal"):
        raise ValueError("should be a back end and a number, such as cuda:0, rocm:1 or Vulkan0")
    return text


Size = Annotated[int, Field(ge=0, lt=2**60), BeforeValidator(_not_boolean)]
Capacity = Annotated[Size, AfterValidator(_plausible)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, str_strip_whitespace=True)


class _Memory(_Section):
    memory_bytes: Capacity
    free_bytes: Size | None = None

    def sizes(self, owner: str) -> tuple[int, int]:
        free_bytes = self.memory_bytes if self.free_bytes is None else self.free_bytes
        if free_bytes > self.memory_bytes:
            raise ValueError(f"{owner} has more free_bytes than memory_bytes")
        return self.memory_bytes, free_bytes


class _Node(_Memory):
    id: int = Field(ge=0)
    cpus: Annotated[list[int], BeforeValidator(lambda text: parse_ranges(str(text)))] = Field(
        min_length=1
    )


class _Cpu(_Memory):
    cores: Annotated[int, Field(ge=1, le=2**20), BeforeValidator(_not_boolean)]
    name: str = "CPU"
    instruction_sets: list[str] = []
    numa_nodes: list[_Node] = []


class _Links(_Section):
    fabric: str | None = None
    switch: str | None = None
    root_port: str | None = None
    host_bridge: str | None = None
    numa_node: str | None = None


class _Device(_Memory):
    id: Annotated[str, AfterValidator(_device_id)]
    name: str = Field(min_length=1)
    integrated: bool = False
    shared_memory: bool | None = None
    architecture: str | None = None
    uuid: str | None = None
    pci_address: str | None = None
    links: _Links = _Links()
    aliases: list[str] = []
    other_names: list[str] = []


class _Machine(_Section):
    cpu: _Cpu | None = None
    devices: list[_Device] = Field(max_length=MAX_DEVICES)
    # True of the process that wrote the file, and of no other.
    hidden: Any = None
    warnings: Any = None


def load_hardware(hardware: str) -> Inventory:
    """From a file, or from a line that names cards."""
    path = Path(hardware).expanduser()
    try:
        is_file = path.exists() and not path.is_dir()
    except OSError:
        is_file = False
    if is_file or "/" in hardware or hardware.lower().endswith(".json"):
        return read_inventory(path)
    return parse_spec(hardware)


def read_inventory(path: Path) -> Inventory:
    machine = validate_file(_Machine, read_json(path), path)
    try:
        devices = [_to_device(device) for device in machine.devices]
        cpu = (
            _to_cpu(machine.cpu)
            if machine.cpu
            else make_default_cpu([d.memory_bytes for d in devices])
        )
        ids = Counter(
            (*parse_device_name(device.id), device.id.partition(".")[2]) for device in devices
        )
        for (backend, number, _), count in ids.items():
            if count > 1:
                raise ValueError(f"{count} devices have the id {backend}:{number}")
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from error
    # One that is larger than its host has memory of its own, set aside at boot.
    devices = [
        replace(device, shared_memory=device.memory_bytes <= 1.1 * cpu.memory_bytes)
        if device.integrated and given.shared_memory is None
        else device
        for device, given in zip(devices, machine.devices, strict=True)
    ]
    unknown = ", ".join(map(repr, dict.fromkeys(_unknown_keys(machine))))
    warnings = [f"{path} has keys that mean nothing to Berth: {unknown}."] if unknown else []
    return Inventory(cpu, tuple(devices), warnings=tuple(warnings))


def _unknown_keys(content: object) -> Iterator[str]:
    if isinstance(content, _Section):
        yield from content.model_extra or {}
        content = [getattr(content, name) for name in type(content).model_fields]
    if isinstance(content, list):
        for part in content:
            yield from _unknown_keys(part)


def _to_device(given: _Device) -> Device:
    is_slice = (given.uuid or "").startswith("MIG-")
    return Device(
        given.id,
        " ".join(given.name.split()),  # cards are alike by name, and pasted ones differ in spaces
        *given.sizes(given.id),
        given.integrated,
        bool(given.shared_memory),
        given.architecture or lookup_architecture(given.name),
        given.uuid,
        given.pci_address,
        Links(*(getattr(given.links, level) for level in _Links.model_fields)),
        tuple(given.aliases),
        tuple(given.other_names),
        mask_entry=given.uuid if is_slice else str(parse_device_name(given.id)[1] or 0),
    )


def _to_cpu(given: _Cpu) -> Cpu:
    nodes = [NumaNode(n.id, tuple(n.cpus), *n.sizes(f"node {n.id}")) for n in given.numa_nodes]
    cpus = [cpu for node in nodes for cpu in node.cpus]
    if len({node.id for node in nodes}) < len(nodes) or len(set(cpus)) < len(cpus):
        raise ValueError("two numa_nodes have the same id, or the same CPU")
    return Cpu(
        given.cores, *given.sizes("cpu"), given.name, tuple(given.instruction_sets), tuple(nodes)
    )
