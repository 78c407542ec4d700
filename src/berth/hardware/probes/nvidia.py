"""Probing NVIDIA's GPUs and MIG instances through NVML."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from berth.errors import BerthError
from berth.hardware import masks
from berth.hardware.inventory import Device, Links
from berth.hardware.probes.host import Host, ProbeResult, run_command
from berth.utils import sysfs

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
    """Yield each GPU or MIG instance, and then each whole GPU again with its links."""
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


def read_cuda_version() -> tuple[int, ...]:
    """Return the newest CUDA that the driver supports, as `(13, 0)`, or `()` if that is unknown."""
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        try:
            major, rest = divmod(int(nvml.nvmlSystemGetCudaDriverVersion()), 1000)
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError:
        return ()
    return major, rest // 10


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
        gpus, devices = [], []
        for index in range(nvml.nvmlDeviceGetCount()):
            gpu = Device(f"cuda:{index}", "NVIDIA GPU", 0, 0, mask_entry=str(index))
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                gpu = self._read_identity(handle, gpu)
                devices += self._list_mig(handle, gpu) or [self._read_memory(handle, gpu)]
                handles[gpu.id] = handle
            except nvml.NVMLError as error:
                yield f"{gpu.id} did not answer ({error}), and is left out."
                devices.append(replace(gpu, hidden_by=f"it did not answer ({error})"))
            gpus.append(gpu)
            yield None

        try:
            gpus = self._sort_by_cuda_order(gpus)
        except BerthError as error:
            yield (
                f"CUDA numbers different GPUs fastest first, but the query for that order {error}. "
                "Berth therefore reads CUDA_VISIBLE_DEVICES in nvidia-smi's order."
            )
        devices = masks.apply_cuda_mask(devices, gpus, self._host.environ)
        yield from devices

        # The topology comes last, since it can take minutes and a plan can do without it.
        whole_gpus = [d for d in devices if d.id in handles and not d.hidden_by]
        for index, device in enumerate(whole_gpus):
            earlier = [(handles[other.id], other.links) for other in whole_gpus[:index]]
            links = self._read_links(device.id, handles[device.id], earlier)
            whole_gpus[index] = replace(device, links=links)
            yield whole_gpus[index]

    def _try_call(self, call: Callable[..., Result], *arguments: Any) -> Result | None:
        """Make an NVML call that some GPUs do not support. Return None if it fails."""
        try:
            return call(*arguments)
        except self._nvml.NVMLError:
            return None

    def _read_identity(self, handle: Any, gpu: Device) -> Device:
        nvml = self._nvml
        capability = self._try_call(nvml.nvmlDeviceGetCudaComputeCapability, handle)
        pci = self._try_call(nvml.nvmlDeviceGetPciInfo, handle)
        mode = self._try_call(nvml.nvmlDeviceGetComputeMode, handle)
        prohibited = mode == nvml.NVML_COMPUTEMODE_PROHIBITED
        return replace(
            gpu,
            name=nvml.nvmlDeviceGetName(handle),
            uuid=self._try_call(nvml.nvmlDeviceGetUUID, handle),
            architecture=f"sm_{capability[0]}{capability[1]}" if capability else None,
            pci_address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else None,
            hidden_by="its compute mode is Prohibited" if prohibited else None,
        )

    def _read_memory(self, handle: Any, device: Device) -> Device:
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

    def _list_mig(self, handle: Any, gpu: Device) -> list[Device]:
        """Return the MIG instances that replace a GPU, or nothing if MIG mode is off."""
        nvml = self._nvml
        mode = self._try_call(nvml.nvmlDeviceGetMigMode, handle)
        if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return []
        found = []
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            if mig := self._try_call(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
                uuid = nvml.nvmlDeviceGetUUID(mig)
                name = self._try_call(nvml.nvmlDeviceGetName, mig) or f"{gpu.name} MIG"
                device = replace(gpu, id=f"{gpu.id}.{index}", name=name, uuid=uuid)
                instance = self._try_call(nvml.nvmlDeviceGetGpuInstanceId, mig)
                found.append((instance, replace(self._read_memory(mig, device), mask_entry=uuid)))
        # The compute instances of one GPU instance each report all of the memory that they share.
        num_sharing = Counter(instance for instance, _ in found if instance is not None)
        return [
            replace(device, free_bytes=device.free_bytes // (num_sharing[instance] or 1))
            for instance, device in found
        ] or [replace(gpu, hidden_by="it is in MIG mode and has no instances")]

    def _sort_by_cuda_order(self, gpus: list[Device]) -> list[Device]:
        """Reorder from NVML's PCI order. It matters only for a numeric mask over different GPUs."""
        environ = dict(self._host.environ)
        is_numeric = environ.pop(masks.CUDA, "").strip()[:1].isdigit()
        are_identical = len({gpu.name for gpu in gpus}) < 2
        if are_identical or not is_numeric or environ.get(masks.CUDA_ORDER) == "PCI_BUS_ID":
            return gpus
        command = [sys.executable, "-IS", "-c", _CUDA_ORDER_SCRIPT]
        buses = run_command(command, environ, self._host.timeout_seconds / 2).split()
        rank: dict[str | None, int] = {bus: ordinal for ordinal, bus in enumerate(buses)}
        return sorted(gpus, key=lambda gpu: rank.get(gpu.pci_address, len(rank)))

    def _read_links(self, gpu_id: str, handle: Any, earlier: Sequence[tuple[Any, Links]]) -> Links:
        """Label each level like an earlier GPU that is connected there, or else with this id."""
        nvml = self._nvml
        labels = dict.fromkeys(["fabric", *_PCI_LEVELS], gpu_id)
        for other, links in reversed(earlier):
            nvlink = nvml.NVML_P2P_CAPS_INDEX_NVLINK
            status = self._try_call(nvml.nvmlDeviceGetP2PStatus, handle, other, nvlink)
            if status == nvml.NVML_P2P_STATUS_OK:
                labels["fabric"] = links.fabric or gpu_id
            distance = self._try_call(nvml.nvmlDeviceGetTopologyCommonAncestor, handle, other)
            for level, max_distance in _PCI_LEVELS.items():
                if distance is not None and distance <= max_distance:
                    labels[level] = getattr(links, level)
        return Links(**labels)
