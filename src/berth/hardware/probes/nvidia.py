"""NVIDIA's cards and MIG slices, through NVML."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from berth.errors import BerthError
from berth.hardware import masks, sysfs
from berth.hardware.inventory import Device, Links
from berth.hardware.probes.host import Finding, Host, run_command

Result = TypeVar("Result")

_VENDOR_ID = 0x10DE
_DISPLAY_CLASS = 0x03
# NVML's levels, as `nvidia-smi topo -m` names them: PIX, PXB, PHB and NODE.
_PCI_LEVELS = {"switch": 10, "root_port": 20, "host_bridge": 30, "numa_node": 40}
# Prints each card's bus in the order that CUDA numbers them. It makes no context on any.
_CUDA_ORDER = """
import ctypes
cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for ordinal in range(count.value):
    bus = ctypes.create_string_buffer(32)
    assert cuda.cuDeviceGet(ctypes.byref(device), ordinal) == 0
    assert cuda.cuDeviceGetPCIBusId(bus, 32, device) == 0
    print(bus.value.decode().lower())
"""


def probe(host: Host) -> Iterator[Finding]:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        absent = error.value in (
            nvml.NVML_ERROR_LIBRARY_NOT_FOUND,
            nvml.NVML_ERROR_DRIVER_NOT_LOADED,
        )
        if not absent or _has_card(host):
            yield (
                f"NVIDIA's driver did not answer ({error}), so its cards are unknown. "
                "Check that nvidia-smi works here."
            )
        return
    try:
        yield from _Session(nvml, host).devices()
    finally:
        nvml.nvmlShutdown()


def _has_card(host: Host) -> bool:
    return (host.root / "etc/nv_tegra_release").exists() or any(
        sysfs.read_int(folder / "vendor") == _VENDOR_ID
        and (sysfs.read_int(folder / "class") or 0) >> 16 == _DISPLAY_CLASS
        for folder in (host.root / "sys/bus/pci/devices").glob("*")
    )


class _Session:
    def __init__(self, nvml: Any, host: Host) -> None:
        self._nvml = nvml
        self._host = host

    def devices(self) -> Iterator[Finding]:
        nvml = self._nvml
        handles: dict[str, Any] = {}
        cards, found = [], []
        for index in range(nvml.nvmlDeviceGetCount()):
            card = Device(f"cuda:{index}", "NVIDIA GPU", 0, 0, mask_entry=str(index))
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                card = self._identify(handle, card)
                found += self._slices(handle, card) or [self._measure(handle, card)]
                handles[card.id] = handle
            except nvml.NVMLError as error:
                yield f"{card.id} did not answer ({error}), and is left out."
                found.append(replace(card, hidden_by=f"it did not answer ({error})"))
            cards.append(card)
            yield None

        try:
            cards = self._in_cuda_order(cards)
        except BerthError as error:
            yield (
                "CUDA numbers unlike cards fastest first, and when asked for that order it "
                f"{error}. CUDA_VISIBLE_DEVICES is read in nvidia-smi's order."
            )
        found = masks.apply_cuda_mask(found, cards, self._host.environ)
        yield from found

        # Last, since this can take minutes, and a plan can do without it.
        whole = [device for device in found if device.id in handles and not device.hidden_by]
        for index, device in enumerate(whole):
            earlier = [(handles[other.id], other.links) for other in whole[:index]]
            whole[index] = replace(device, links=self._links(device, handles[device.id], earlier))
            yield whole[index]

    def _optional(self, call: Callable[..., Result], *arguments: Any) -> Result | None:
        try:
            return call(*arguments)
        except self._nvml.NVMLError:
            return None

    def _identify(self, handle: Any, card: Device) -> Device:
        nvml = self._nvml
        capability = self._optional(nvml.nvmlDeviceGetCudaComputeCapability, handle)
        pci = self._optional(nvml.nvmlDeviceGetPciInfo, handle)
        mode = self._optional(nvml.nvmlDeviceGetComputeMode, handle)
        prohibited = mode == nvml.NVML_COMPUTEMODE_PROHIBITED
        return replace(
            card,
            name=nvml.nvmlDeviceGetName(handle),
            uuid=self._optional(nvml.nvmlDeviceGetUUID, handle),
            architecture=f"sm_{capability[0]}{capability[1]}" if capability else None,
            pci_address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else None,
            hidden_by="its compute mode is Prohibited" if prohibited else None,
        )

    def _measure(self, handle: Any, device: Device) -> Device:
        nvml = self._nvml
        try:
            memory = self._optional(
                nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2
            ) or nvml.nvmlDeviceGetMemoryInfo(handle)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
                raise
            cpu = self._host.cpu  # GB10 and Jetson have no memory of their own
            unified = replace(device, integrated=True, shared_memory=True)
            return replace(unified, memory_bytes=cpu.memory_bytes, free_bytes=cpu.free_bytes)
        memory_bytes = memory.total - getattr(memory, "reserved", 0)
        return replace(device, memory_bytes=memory_bytes, free_bytes=min(memory.free, memory_bytes))

    def _slices(self, handle: Any, card: Device) -> list[Device]:
        nvml = self._nvml
        mode = self._optional(nvml.nvmlDeviceGetMigMode, handle)
        if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return []
        slices = []
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            if part := self._optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
                uuid = nvml.nvmlDeviceGetUUID(part)
                name = self._optional(nvml.nvmlDeviceGetName, part) or f"{card.name} MIG"
                device = replace(card, id=f"{card.id}.{index}", name=name, uuid=uuid)
                instance = self._optional(nvml.nvmlDeviceGetGpuInstanceId, part)
                slices.append((instance, replace(self._measure(part, device), mask_entry=uuid)))
        # The compute instances of one GPU instance each report all of the memory that they share.
        sharers = Counter(instance for instance, _ in slices if instance is not None)
        return [
            replace(device, free_bytes=device.free_bytes // (sharers[instance] or 1))
            for instance, device in slices
        ] or [replace(card, hidden_by="MIG is on, and it has no slices")]

    def _in_cuda_order(self, cards: list[Device]) -> list[Device]:
        """NVML goes by PCI address. That matters only to a mask of numbers over unlike cards."""
        environ = dict(self._host.environ)
        numbered = environ.pop(masks.CUDA, "").strip()[:1].isdigit()
        alike = len({card.name for card in cards}) < 2
        if alike or not numbered or environ.get(masks.CUDA_ORDER) == "PCI_BUS_ID":
            return cards
        command = [sys.executable, "-IS", "-c", _CUDA_ORDER]
        buses = run_command(command, environ, self._host.patience_seconds / 2).split()
        rank: dict[str | None, int] = {bus: ordinal for ordinal, bus in enumerate(buses)}
        return sorted(cards, key=lambda card: rank.get(card.pci_address, len(rank)))

    def _links(self, device: Device, handle: Any, earlier: Sequence[tuple[Any, Links]]) -> Links:
        """At each level it takes the label of a card that it is joined to, or else its own id."""
        nvml = self._nvml
        labels = dict.fromkeys(["fabric", *_PCI_LEVELS], device.id)
        for other, links in reversed(earlier):
            nvlink = nvml.NVML_P2P_CAPS_INDEX_NVLINK
            status = self._optional(nvml.nvmlDeviceGetP2PStatus, handle, other, nvlink)
            if status == nvml.NVML_P2P_STATUS_OK:
                labels["fabric"] = links.fabric or device.id
            distance = self._optional(nvml.nvmlDeviceGetTopologyCommonAncestor, handle, other)
            for level, most in _PCI_LEVELS.items():
                if distance is not None and distance <= most:
                    labels[level] = getattr(links, level)
        return Links(**labels)
