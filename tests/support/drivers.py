"""Fake drivers: sysfs trees and an NVML, with figures from real machines."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import pynvml

from berth.hardware.catalog import parse_spec

MIB, GIB = 2**20, 2**30


def write_files(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())


def add_host(root, total_gib=124, available_gib=110):
    text = f"MemTotal: {total_gib * 2**20} kB\nMemAvailable: {available_gib * 2**20} kB"
    write_files(root, {"proc/meminfo": text})


def add_card(root, bus, vendor, driver, files, *, passed_in=True):
    """Add a DRM device to the fake sysfs, and return the minor number of its render node."""
    minor = 128 + len(list(root.glob("sys/class/drm/renderD*")))
    folder = root / f"sys/devices/pci0000:00/0000:00:{bus % 32:02x}.1/0000:{bus:02x}:00.0"
    write_files(folder, {"vendor": hex(vendor), "numa_node": -1, **files})
    (folder / "driver").symlink_to(root / "sys/bus/pci/drivers" / driver)
    node = root / f"sys/class/drm/renderD{minor}"
    node.mkdir(parents=True)
    (node / "device").symlink_to(folder)
    if passed_in:
        write_files(root, {f"dev/dri/renderD{minor}": ""})
    return minor


def add_amd(root, bus, files, gfx, *, hive=0, partitions=1, passed_in=True):
    minor = add_card(root, bus, 0x1002, "amdgpu", files, passed_in=passed_in)
    nodes = root / "sys/class/kfd/kfd/topology/nodes"
    write_files(root, {"dev/kfd": ""})
    write_files(nodes, {"0/properties": "cpu_cores_count 16\nsimd_count 0"})
    for partition in range(partitions):
        properties = {"simd_count": 80, "gfx_target_version": gfx, "drm_render_minor": minor}
        properties |= {"location_id": bus << 8 | partition, "domain": 0, "hive_id": hive}
        properties["unique_id"] = 0xABC000 + bus
        text = "\n".join(f"{key} {value}" for key, value in properties.items())
        write_files(nodes, {f"{len(list(nodes.iterdir()))}/properties": text})


STRIX_HALO = {
    "device": "0x1586",
    "mem_info_gtt_total": 103079215104,
    "mem_info_vram_total": 4294967296,
}
RX_7900_XTX = {
    "device": "0x744c",
    "product_name": "AMD Radeon RX 7900 XTX",
    "board_info": "type : cem",
    "mem_info_vram_total": 24560 * MIB,
    "mem_info_vram_used": 36 * MIB,
    "mem_info_gtt_total": 62 * GIB,
}


def nvidia_card(name, total_mib, reserved_mib=0, used_mib=0, **more):
    """Describe a GPU for `install_nvml`. A `total_mib` of None means unified memory.

    `slices` lists its MIG instances, and `fails` maps the name of an NVML call to an error code.
    """
    card = {"name": name, "mib": (total_mib, reserved_mib, used_mib), "capability": (9, 0)}
    card |= {"nvlink": None, "bridge": None, "slices": None, "fails": {}, "instance": None}
    return SimpleNamespace(**card | more)


def install_nvml(monkeypatch, cards, *, hangs_in=None):
    """Replace pynvml's calls. The one named `hangs_in` blocks until the returned event is set."""
    released = threading.Event()
    for index, card in enumerate(cards):
        card.bus, card.uuid = index + 1, f"GPU-{index + 10:08x}-1111-2222-3333-444444444444"
        for number, part in enumerate(card.slices or []):
            part.uuid = f"MIG-{index:04x}{number:04x}-1111-2222-3333-444444444444"

    def get_memory(card, version=None):
        if card.mib[0] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        total, reserved, used = (mib * MIB for mib in card.mib)
        return SimpleNamespace(total=total, reserved=reserved, free=total - reserved - used)

    def get_mig_instance(card, index):
        if index >= len(card.slices):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return card.slices[index]

    def are_linked(first, second, link):
        return getattr(first, link) is not None and getattr(first, link) == getattr(second, link)

    calls = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": cards.__getitem__,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetCudaComputeCapability": lambda card: card.capability,
        "DeviceGetPciInfo": lambda card: SimpleNamespace(domain=0, bus=card.bus, device=0),
        "DeviceGetComputeMode": lambda card: 0,
        "DeviceGetMemoryInfo": get_memory,
        "DeviceGetMigMode": lambda card: [int(card.slices is not None)] * 2,
        "DeviceGetMaxMigDeviceCount": lambda card: 7,
        "DeviceGetMigDeviceHandleByIndex": get_mig_instance,
        "DeviceGetGpuInstanceId": lambda card: card.instance,
        "DeviceGetP2PStatus": lambda a, b, _: 0 if are_linked(a, b, "nvlink") else 5,
        "DeviceGetTopologyCommonAncestor": lambda a, b: 30 if are_linked(a, b, "bridge") else 50,
    }

    def add_faults(name, call):
        def wrapper(*arguments):
            if name == hangs_in:
                released.wait()
            if arguments and (code := getattr(arguments[0], "fails", {}).get(name)):
                raise pynvml.NVMLError(code)
            return call(*arguments)

        return wrapper

    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", add_faults(name, call))
    return released


def make_mixed_machine():
    """Four NVIDIA GPUs and an AMD APU, with the names that llama.cpp would give them."""
    inventory = parse_spec("3xRTX-4090+RTX-3090+Strix-Halo")
    native_names = ["CUDA0", "CUDA1", "CUDA2", "CUDA3", "ROCm0"]
    devices = [
        replace(device, aliases=(native_names[index], f"Vulkan{index}"))
        for index, device in enumerate(inventory.devices)
    ]
    return replace(inventory, devices=tuple(devices))
