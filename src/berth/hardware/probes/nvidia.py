"""Probing NVIDIA's GPUs and MIG instances through NVML."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from berth.errors import BerthError
from berth.hardware import masks, sysfs
from berth.hardware.inventory import Device, Links
from berth.hardware.probes.host import Host, ProbeResult, run_command

Result = TypeVar("Result")

_VENDOR_ID = 0x10DE
_DISPLAY_CLASS = 0x03
# These are NVML's topology levels, which `nvidia-smi topo -m` calls PIX, PXB, PHB and NODE.
_PCI_LEVELS = {"switch": 10, "root_port": 20, "host_bridge": 30, "numa_node": 40}
# This prints each GPU's PCI address in CUDA's order, without creating a CUDA context.
_CUDA_ORDER_SCRIPT = """
import ctypes
cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for ordinal in range(count.value):
    bus = ctypes.create_string_buffer(32)
    assert cuda.cuDeviceGet(ctypes.byref(device), ordinal) == 0
    assert cuda.cuDeviceGetPCIBusId(bus, 32, device) == 0
    print(bus.value.decode().lower())
"""


def probe(host: Host) -> Iterator[ProbeResult]:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        no_driver = (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if error.value not in no_driver or _has_nvidia_gpu(host):
            yield (
                f"NVIDIA's driver did not answer ({error}), so its GPUs are unknown. "
                "Check that nvidia-smi works here."
            )
        return
    try:
        yield from _NvmlProbe(nvml, host).run()
    finally:
        nvml.nvmlShutdown()


def _has_nvidia_gpu(host: Host) -> bool:
    return (host.root / "etc/nv_tegra_release").exists() or any(
        sysfs.read_int(folder / "vendor") == _VENDOR_ID
        and (sysfs.read_int(folder / "class") or 0) >> 16 == _DISPLAY_CLASS
        for folder in (host.root / "sys/bus/pci/devices").glob("*")
    )


class _NvmlProbe:
    """One pass over the GPUs, while NVML is initialized."""

    def __init__(self, nvml: Any, host: Host) -> None:
        self._nvml = nvml
        self._host = host

    def run(self) -> Iterator[ProbeResult]:
        nvml = self._nvml
        handles: dict[str, Any] = {}
        cards, devices = [], []
        for index in range(nvml.nvmlDeviceGetCount()):
            card = Device(f"cuda:{index}", "NVIDIA GPU", 0, 0, mask_entry=str(index))
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                card = self._identify(handle, card)
                devices += self._list_mig(handle, card) or [self._measure(handle, card)]
                handles[card.id] = handle
            except nvml.NVMLError as error:
                yield f"{card.id} did not answer ({error}), and is left out."
                devices.append(replace(card, hidden_by=f"it did not answer ({error})"))
            cards.append(card)
            yield None

        try:
            cards = self._sort_by_cuda_order(cards)
        except BerthError as error:
            yield (
                f"CUDA numbers different GPUs fastest first, but the query for that order {error}. "
                "Berth therefore reads CUDA_VISIBLE_DEVICES in nvidia-smi's order."
            )
        devices = masks.apply_cuda_mask(devices, cards, self._host.environ)
        yield from devices

        # The topology comes last, since it can take minutes and a plan can do without it.
        whole = [device for device in devices if device.id in handles and not device.hidden_by]
        for index, device in enumerate(whole):
            earlier = [(handles[other.id], other.links) for other in whole[:index]]
            whole[index] = replace(
                device, links=self._read_links(device, handles[device.id], earlier)
            )
            yield whole[index]

    def _try_call(self, call: Callable[..., Result], *arguments: Any) -> Result | None:
        try:
            return call(*arguments)
        except self._nvml.NVMLError:
            return None

    def _identify(self, handle: Any, card: Device) -> Device:
        nvml = self._nvml
        capability = self._try_call(nvml.nvmlDeviceGetCudaComputeCapability, handle)
        pci = self._try_call(nvml.nvmlDeviceGetPciInfo, handle)
        mode = self._try_call(nvml.nvmlDeviceGetComputeMode, handle)
        prohibited = mode == nvml.NVML_COMPUTEMODE_PROHIBITED
        return replace(
            card,
            name=nvml.nvmlDeviceGetName(handle),
            uuid=self._try_call(nvml.nvmlDeviceGetUUID, handle),
            architecture=f"sm_{capability[0]}{capability[1]}" if capability else None,
            pci_address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else None,
            hidden_by="its compute mode is Prohibited" if prohibited else None,
        )

    def _measure(self, handle: Any, device: Device) -> Device:
        nvml = self._nvml
        try:
            memory = self._try_call(
                nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2
            ) or nvml.nvmlDeviceGetMemoryInfo(handle)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
                raise
            cpu = self._host.cpu  # GB10 and Jetson have no memory of their own.
            unified = replace(device, integrated=True, shared_memory=True)
            return replace(unified, memory_bytes=cpu.memory_bytes, free_bytes=cpu.free_bytes)
        memory_bytes = memory.total - getattr(memory, "reserved", 0)
        return replace(device, memory_bytes=memory_bytes, free_bytes=min(memory.free, memory_bytes))

    def _list_mig(self, handle: Any, card: Device) -> list[Device]:
        nvml = self._nvml
        mode = self._try_call(nvml.nvmlDeviceGetMigMode, handle)
        if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return []
        instances = []
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            if part := self._try_call(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
                uuid = nvml.nvmlDeviceGetUUID(part)
                name = self._try_call(nvml.nvmlDeviceGetName, part) or f"{card.name} MIG"
                device = replace(card, id=f"{card.id}.{index}", name=name, uuid=uuid)
                instance = self._try_call(nvml.nvmlDeviceGetGpuInstanceId, part)
                instances.append((instance, self._measure(part, replace(device, mask_entry=uuid))))
        # The compute instances of one GPU instance each report all of the memory that they share.
        sharers = Counter(instance for instance, _ in instances if instance is not None)
        return [
            replace(device, free_bytes=device.free_bytes // (sharers[instance] or 1))
            for instance, device in instances
        ] or [replace(card, hidden_by="it is in MIG mode and has no instances")]

    def _sort_by_cuda_order(self, cards: list[Device]) -> list[Device]:
        """Reorder from NVML's PCI order. It matters only for a numeric mask over different GPUs."""
        environ = dict(self._host.environ)
        is_numeric = environ.pop(masks.CUDA, "").strip()[:1].isdigit()
        are_identical = len({card.name for card in cards}) < 2
        if are_identical or not is_numeric or environ.get(masks.CUDA_ORDER) == "PCI_BUS_ID":
            return cards
        command = [sys.executable, "-IS", "-c", _CUDA_ORDER_SCRIPT]
        buses = run_command(command, environ, self._host.timeout_seconds / 2).split()
        rank: dict[str | None, int] = {bus: ordinal for ordinal, bus in enumerate(buses)}
        return sorted(cards, key=lambda card: rank.get(card.pci_address, len(rank)))

    def _read_links(
        self, device: Device, handle: Any, earlier: Sequence[tuple[Any, Links]]
    ) -> Links:
        """Label each level like an earlier GPU that is connected there, or else with this id."""
        nvml = self._nvml
        labels = dict.fromkeys(["fabric", *_PCI_LEVELS], device.id)
        for other, links in reversed(earlier):
            nvlink = nvml.NVML_P2P_CAPS_INDEX_NVLINK
            status = self._try_call(nvml.nvmlDeviceGetP2PStatus, handle, other, nvlink)
            if status == nvml.NVML_P2P_STATUS_OK:
                labels["fabric"] = links.fabric or device.id
            distance = self._try_call(nvml.nvmlDeviceGetTopologyCommonAncestor, handle, other)
            for level, max_distance in _PCI_LEVELS.items():
                if distance is not None and distance <= max_distance:
                    labels[level] = getattr(links, level)
        return Links(**labels)
