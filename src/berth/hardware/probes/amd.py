"""Probing AMD's GPUs and APUs in sysfs: amdgpu gives their memory, and KFD their ROCm indexes."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from berth.hardware import masks
from berth.hardware.inventory import Device
from berth.hardware.probes import drm
from berth.hardware.probes.host import Host, ProbeResult
from berth.utils import sysfs

_VENDOR_ID = 0x1002
_PRODUCT_DATABASES = ("opt/amdgpu/share/libdrm/amdgpu.ids", "usr/share/libdrm/amdgpu.ids")


def probe(host: Host) -> Iterator[ProbeResult]:
    """Yield the devices that ROCm can open, in its order, and then the other amdgpu devices."""
    root = host.root
    cards = {c.pci_address: c for c in drm.list_cards(root, _VENDOR_ID) if c.driver == "amdgpu"}
    nodes = []
    if cards and not drm.inaccessible_reason(root, root / "dev/kfd"):
        for folder in sysfs.list_numbered(root / "sys/class/kfd/kfd/topology/nodes").values():
            node = sysfs.read_table(folder / "properties")
            if node.get("simd_count") and (address := _format_pci_address(node)) in cards:
                # ROCm skips a GPU that it cannot open, and numbers the rest.
                minor = node.get("drm_render_minor", cards[address].render_minor)
                if not drm.inaccessible_reason(root, drm.render_node(root, minor)):
                    nodes.append((address, folder, node))

    partitions = Counter(address for address, _, _ in nodes)
    devices = []
    for index, (address, folder, node) in enumerate(nodes):
        device = _make_device(f"rocm:{index}", cards[address], host)
        if partitions[address] > 1:
            device = _size_partition(device, folder, partitions[address])
        hive, serial = node.get("hive_id"), node.get("unique_id")
        devices.append(
            replace(
                device,
                architecture=_format_gfx_version(node.get("gfx_target_version")),
                uuid=f"GPU-{serial:016x}" if serial else None,
                links=replace(device.links, fabric=f"{hive:x}" if hive else None),
            )
        )
    yield from masks.apply_rocm_masks(devices, host.environ)

    for address, card in cards.items():
        if address not in partitions:  # ROCm cannot reach this GPU, but Vulkan may.
            reason = drm.inaccessible_reason(root, drm.render_node(root, card.render_minor))
            yield replace(_make_device(f"drm:{card.render_minor}", card, host), hidden_by=reason)


def _format_pci_address(node: dict[str, int]) -> str:
    """Return a KFD node's address. Its low three bits hold a partition, not a PCI function."""
    location = node.get("location_id", 0)
    return f"{node.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.0"


def _format_gfx_version(version: int | None) -> str | None:
    """Name a KFD target version: 90010 is gfx90a."""
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None


def _make_device(device_id: str, card: drm.DrmCard, host: Host) -> Device:
    def total_and_free(pool: str) -> tuple[int, int]:
        total = sysfs.read_int(card.folder / f"mem_info_{pool}_total") or 0
        return total, max(0, total - (sysfs.read_int(card.folder / f"mem_info_{pool}_used") or 0))

    vram, gtt = total_and_free("vram"), total_and_free("gtt")
    integrated = _is_apu(card.folder)
    # An APU uses the larger of its reserved VRAM and its GTT, which is host memory.
    shared = integrated and gtt[0] > vram[0]
    memory_bytes, free_bytes = (gtt[0], min(gtt[1], host.cpu.free_bytes)) if shared else vram
    return Device(
        device_id,
        _read_product_name(card),
        memory_bytes,
        free_bytes,
        integrated,
        shared,
        pci_address=card.pci_address,
        links=card.links,
    )


def _is_apu(folder: Path) -> bool:
    """Whether the GPU is integrated. From Linux 6.7, only a discrete GPU has board_info."""
    if (folder / "board_info").exists():
        return False
    try:
        with (folder / "gpu_metrics").open("rb") as file:
            table_format = file.read(4)[2]
    except (OSError, IndexError):  # The GPU is suspended, or too old to have metrics.
        return not any((folder / name).exists() for name in ("mem_info_vram_vendor", "pp_table"))
    return table_format > 1 or not (folder / "mem_info_vram_vendor").exists()


def _size_partition(device: Device, node: Path, count: int) -> Device:
    """Limit a partition to its share, since each may report the whole pool of memory."""
    bank_bytes = sysfs.read_table(node / "mem_banks/0/properties").get("size_in_bytes")
    memory_bytes = min(bank_bytes or device.memory_bytes, device.memory_bytes // count)
    free_bytes = min(memory_bytes, device.free_bytes // count)
    return replace(device, memory_bytes=memory_bytes, free_bytes=free_bytes)


def _read_product_name(card: drm.DrmCard) -> str:
    if name := sysfs.read_text(card.folder / "product_name"):
        return name
    chip, revision = (sysfs.read_int(card.folder / file) or 0 for file in ("device", "revision"))
    for path in _PRODUCT_DATABASES:
        products = sysfs.read_text(card.root / path)
        if match := re.search(rf"(?m)^{chip:04X},\s*{revision:02X},\s*(.+)", products):
            return match[1]
    return f"AMD {card.lookup_name() or f'GPU {chip:#06x}'}"
