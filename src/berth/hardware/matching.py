"""Merging the devices that llama.cpp lists with those that the vendors' drivers report.

llama.cpp prints no PCI address, so devices are matched by vendor, by whether they are integrated,
by product name and by size. GPUs that are alike in all of those are paired by their free memory,
and then in order. In this module, an `entry` is a device as llama.cpp lists it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from berth.hardware import masks
from berth.hardware.inventory import VENDOR_BACKENDS, Device, Inventory, parse_device_name
from berth.hardware.probes.host import Host
from berth.utils.units import GIB

_SIZE_TOLERANCE = 0.12  # ECC takes a sixteenth of the memory, and drivers reserve varying amounts.


def merge_devices(
    probed: Sequence[Device], listed: Mapping[Path, Sequence[Device]], host: Host
) -> Inventory:
    """Build an inventory in which each GPU appears once, with all of its names."""
    devices = {device.id: device for device in probed}
    listings: dict[Path, dict[str, str]] = {path: {} for path in listed}
    vulkan_ids: dict[Path, set[str]] = {}
    # Native backends go first, so that a GPU that only llama.cpp found takes its id from one.
    groups = dict.fromkeys((path, entry.backend) for path in listed for entry in listed[path])
    for path, backend in sorted(groups, key=lambda group: group[1] not in VENDOR_BACKENDS.values()):
        entries = [entry for entry in listed[path] if entry.backend == backend]
        if backend in VENDOR_BACKENDS.values():
            candidates = [device for device in devices.values() if not device.hidden_by]
        else:  # Vulkan ignores the vendors' masks, and lists devices in PCI order.
            candidates = sorted(devices.values(), key=lambda device: device.pci_address or "~")
        pairs, ids = _pair_devices(entries, candidates), set()
        for entry in entries:
            device = pairs.get(entry)
            if not device and any(_is_compatible(entry, d) for d in candidates if d.pci_address):
                continue  # This is a second driver for a GPU that is already paired.
            device = _add_names(device or _make_device(entry, entries, devices, host), entry)
            devices[device.id] = device
            listings[path][entry.id] = device.id
            ids.add(device.id)
        if backend == "vulkan":
            vulkan_ids[path] = ids

    merged = [_apply_all_masks(device, vulkan_ids, host.environ) for device in devices.values()]
    merged.sort(key=lambda d: (d.backend, parse_device_name(d.id)[1] or 0, d.id))
    usable = tuple(device for device in merged if not device.hidden_by)
    warnings = tuple(
        f"{path} does not list {device.id} ({device.name}): some Vulkan builds hide an "
        "integrated GPU when a discrete GPU is present. Use a newer build, or set "
        f"{masks.VULKAN} to the numbers of both in `vulkaninfo --summary`."
        for path, ids in vulkan_ids.items()
        for device in usable
        if device.integrated and device.id not in ids
    )
    hidden = tuple(device for device in merged if device.hidden_by)
    return Inventory(host.cpu, usable, hidden, warnings, listings)


def _is_compatible(entry: Device, device: Device) -> bool:
    """Whether the two could be the same GPU."""
    if entry.vendor != device.vendor or (not entry.vendor and entry.name != device.name):
        return False
    # Drivers disagree widely on how much of the host's memory an integrated GPU has.
    both_integrated = entry.integrated and device.integrated
    difference = abs(entry.memory_bytes - device.memory_bytes)
    return both_integrated or difference <= _SIZE_TOLERANCE * entry.memory_bytes


def _pair_devices(entries: Sequence[Device], devices: Sequence[Device]) -> dict[Device, Device]:
    """Match entries to devices one to one, taking the most similar pairs first."""

    def split_words(product: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", product.lower()))

    def distance(entry: Device, device: Device) -> tuple[int, ...]:
        return (
            entry.integrated != device.integrated,
            len(split_words(entry.name) ^ split_words(device.name)),
            abs(entry.memory_bytes - device.memory_bytes) // GIB,
            abs(entry.free_bytes - device.free_bytes) // (2 * GIB),
        )

    compatible = [(e, device) for e in entries for device in devices if _is_compatible(e, device)]
    pairs: dict[Device, Device] = {}
    for entry, device in sorted(compatible, key=lambda pair: distance(*pair)):
        if entry not in pairs and device not in pairs.values():
            pairs[entry] = device
    return pairs


def _make_device(
    entry: Device, listing: Sequence[Device], known: Mapping[str, Device], host: Host
) -> Device:
    """Describe a GPU that no driver probe found, with an id that is not in `known`."""
    index = parse_device_name(entry.id)[1] or 0
    while (device_id := f"{entry.backend}:{index}") in known:
        index += 1
    # Vulkan counts all the memory that the driver might lend, which can exceed what the host has.
    shared = entry.integrated and entry.memory_bytes <= host.cpu.memory_bytes * 1.1
    free_bytes = min(entry.free_bytes, host.cpu.free_bytes) if shared else entry.free_bytes
    # A child's mask is in PCI order, and CUDA's default order equals that only for identical GPUs.
    is_pci_order = entry.backend == "rocm" or len({other.name for other in listing}) == 1
    mask_entry = masks.infer_mask_entry(entry.id, host.environ) if is_pci_order else None
    device = replace(entry, id=device_id, mask_entry=mask_entry)
    return replace(device, free_bytes=free_bytes, shared_memory=shared)


def _add_names(device: Device, entry: Device) -> Device:
    """Record llama.cpp's names. A real product name replaces one such as `AMD GPU 0x1586`."""
    products = dict.fromkeys([device.name, *device.other_names, entry.name])
    name, *other_names = sorted(products, key=lambda product: " GPU 0x" in product)
    aliases = tuple(dict.fromkeys([*device.aliases, entry.id]))
    return replace(device, name=name, other_names=tuple(other_names), aliases=aliases)


def _apply_all_masks(
    device: Device, vulkan_ids: Mapping[Path, set[str]], environ: Mapping[str, str]
) -> Device:
    """Hide a GPU from every backend if the mask of any one backend hides it."""
    reason = device.hidden_by
    if device.backend not in VENDOR_BACKENDS.values():
        # The GPU has no index in its vendor's stack, so no mask can be shown to include it.
        for variable in masks.VENDOR_MASKS.get(device.vendor, ()):
            if variable in environ:
                reason = reason or f"{variable} is set, and may not include it"
    is_listed = any(device.id in ids for ids in vulkan_ids.values())
    if masks.VULKAN in environ and not is_listed and (vulkan_ids or not environ[masks.VULKAN]):
        reason = reason or masks.describe_hidden(masks.VULKAN, environ)
    return replace(device, hidden_by=reason)
