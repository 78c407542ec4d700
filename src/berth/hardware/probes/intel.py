"""Probing Intel's GPUs, whose kernel drivers report memory through an ioctl and not in sysfs."""

import ctypes
import fcntl
import os
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from berth.hardware import masks
from berth.hardware.inventory import Device
from berth.hardware.probes import drm
from berth.hardware.probes.host import Host, ProbeResult
from berth.utils import sysfs

_VENDOR_ID = 0x8086
_XE_QUERY, _XE_MEMORY_REGIONS = 0xC0286440, 1
_I915_QUERY, _I915_MEMORY_REGIONS = 0xC0106479, 4
_REPLY_BYTES = 4096
_REGION = struct.Struct("<H6xQQ64x")  # Its class, total bytes, and used (xe) or free bytes.
_DEVICE_MEMORY_CLASS = 1


def probe(host: Host) -> Iterator[ProbeResult]:
    """Yield the GPUs of the xe and i915 drivers, in Level Zero's order."""
    devices = []
    for card in drm.list_cards(host.root, _VENDOR_ID):
        if card.driver not in ("xe", "i915"):
            continue
        name = card.lookup_name() or f"GPU {sysfs.read_text(card.folder / 'device')}"
        device = Device(f"drm:{card.render_minor}", f"Intel {name}", 0, 0)
        device = replace(device, pci_address=card.pci_address, links=card.links)
        node = drm.render_node(host.root, card.render_minor)
        if reason := drm.inaccessible_reason(host.root, node):
            yield replace(device, hidden_by=reason)
            continue
        try:
            memory_bytes, free_bytes = _query_memory(node, card.driver)
        except OSError as error:
            yield f"{device.name} did not report its memory ({error.strerror}), and is left out."
            continue
        if not memory_bytes:
            # The drivers let an integrated GPU have about half of the host's memory.
            memory_bytes = host.cpu.memory_bytes // 2
            free_bytes = min(memory_bytes, host.cpu.free_bytes)
            device = replace(device, integrated=True, shared_memory=True)
        devices.append(replace(device, memory_bytes=memory_bytes, free_bytes=free_bytes))

    if host.environ.get("ZE_ENABLE_PCI_ID_DEVICE_ORDER") != "1":
        devices.sort(key=lambda device: device.integrated)  # Level Zero lists discrete GPUs first.
    numbered = [replace(device, id=f"xpu:{index}") for index, device in enumerate(devices)]
    yield from masks.apply_intel_masks(numbered, host.environ)


def _query_memory(node: Path, driver: str) -> tuple[int, int]:
    """Return the GPU's own total and free bytes. Without privileges, all may appear free."""
    descriptor = os.open(node, os.O_RDWR)
    try:
        reply = _query_xe(descriptor) if driver == "xe" else _query_i915(descriptor)
    finally:
        os.close(descriptor)
    count, first = int.from_bytes(reply[:4], "little"), 8 if driver == "xe" else 16
    regions = _REGION.iter_unpack(reply[first : first + count * _REGION.size])
    local = [(total, other) for kind, total, other in regions if kind == _DEVICE_MEMORY_CLASS]
    total_bytes, other_bytes = sum(total for total, _ in local), sum(other for _, other in local)
    return total_bytes, total_bytes - other_bytes if driver == "xe" else other_bytes


def _query_xe(descriptor: int) -> bytes:
    """Ask xe for its memory regions. A first query, with a size of 0, gives the reply's size."""
    query = struct.Struct("<8xIIQ16x")
    answer = fcntl.ioctl(descriptor, _XE_QUERY, query.pack(_XE_MEMORY_REGIONS, 0, 0))
    reply = ctypes.create_string_buffer(query.unpack(answer)[1])
    request = query.pack(_XE_MEMORY_REGIONS, len(reply), ctypes.addressof(reply))
    fcntl.ioctl(descriptor, _XE_QUERY, request)
    return reply.raw


def _query_i915(descriptor: int) -> bytes:
    """Ask i915 for its memory regions. A kernel too old for discrete GPUs returns none."""
    reply = ctypes.create_string_buffer(_REPLY_BYTES)
    fields = struct.pack("<Qi4xQ", _I915_MEMORY_REGIONS, len(reply), ctypes.addressof(reply))
    item = ctypes.create_string_buffer(fields, len(fields))
    fcntl.ioctl(descriptor, _I915_QUERY, struct.pack("<I4xQ", 1, ctypes.addressof(item)))
    return reply.raw
