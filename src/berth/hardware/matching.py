"""Tells which of llama.cpp's devices are cards that are already known.

It prints no address, so the match is by vendor, kind, product and size. Cards that are alike in
all of those are paired by how full they are, and then in order.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from berth.hardware import masks
from berth.hardware.ggml_devices import Listed
from berth.hardware.inventory import VENDOR_BACKENDS, Device, Inventory, parse_device_name
from berth.hardware.probes.host import Host
from berth.utils.units import GIB

_SIZE_TOLERANCE = 0.12  # ECC takes a sixteenth, and drivers differ on what they reserve


def reconcile(
    probed: Sequence[Device], builds: Mapping[Path, Sequence[Listed]], host: Host
) -> Inventory:
    devices = {device.id: device for device in probed}
    listings: dict[Path, dict[str, str]] = {path: {} for path in builds}
    aliases: dict[tuple[Path, str], dict[str, str]] = {}
    # Vendors' own back ends first, so that a card which only llama.cpp knows is named after one.
    groups = {(path, entry.backend): None for path, listed in builds.items() for entry in listed}
    for path, backend in sorted(groups, key=lambda group: group[1] not in VENDOR_BACKENDS.values()):
        entries = [entry for entry in builds[path] if entry.backend == backend]
        known = _in_listing_order(list(devices.values()), backend)
        pairs = _pair(entries, known)
        aliases[path, backend] = {}
        for entry in entries:
            device = pairs.get(entry)
            if device is None and any(_could_be(entry, d) for d in known if d.pci_address):
                continue  # a second driver for a card that is paired already
            device = _also_called(device or _adopt(entry, entries, devices, host), entry)
            devices[device.id] = device
            aliases[path, backend][device.id] = entry.name
            listings[path][entry.name] = device.id

    vulkan = {path: names for (path, backend), names in aliases.items() if backend == "vulkan"}
    masked = [_under_all_masks(device, vulkan, host.environ) for device in devices.values()]
    usable = [device for device in masked if not device.hidden_by]
    warnings = [
        f"{path} does not list {device.id} ({device.name}): some Vulkan builds hide an "
        "integrated GPU when a discrete card is present. Use a newer build, or set "
        f"{masks.VULKAN} to the numbers of both in `vulkaninfo --summary`."
        for path, names in vulkan.items()
        for device in usable
        if device.integrated and device.id not in names
    ]
    hidden = [device for device in masked if device.hidden_by]
    return Inventory(host.cpu, _in_order(usable), _in_order(hidden), tuple(warnings), listings)


def _in_order(devices: Sequence[Device]) -> tuple[Device, ...]:
    return tuple(sorted(devices, key=lambda d: (d.backend, parse_device_name(d.id)[1] or 0, d.id)))


def _in_listing_order(devices: list[Device], backend: str) -> list[Device]:
    """A vendor's back end lists what its mask leaves. Vulkan heeds none of those masks."""
    if backend in VENDOR_BACKENDS.values():
        return [device for device in devices if not device.hidden_by]
    return sorted(devices, key=lambda device: device.pci_address or "~")


def _could_be(entry: Listed, device: Device) -> bool:
    if entry.vendor != device.vendor or (not entry.vendor and entry.product != device.name):
        return False
    # Drivers disagree widely on how much of the host's memory an integrated GPU has.
    both_integrated = entry.integrated and device.integrated
    gap = abs(entry.memory_bytes - device.memory_bytes)
    return both_integrated or gap <= _SIZE_TOLERANCE * entry.memory_bytes


def _pair(entries: Sequence[Listed], devices: Sequence[Device]) -> dict[Listed, Device]:
    def words(product: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", product.lower()))

    def distance(entry: Listed, device: Device) -> tuple[int, ...]:
        return (
            entry.integrated != device.integrated,
            len(words(entry.product) ^ words(device.name)),
            abs(entry.memory_bytes - device.memory_bytes) // GIB,
            abs(entry.free_bytes - device.free_bytes) // (2 * GIB),
        )

    possible = [(e, device) for e in entries for device in devices if _could_be(e, device)]
    pairs: dict[Listed, Device] = {}
    for entry, device in sorted(possible, key=lambda pair: distance(*pair)):
        if entry not in pairs and device not in pairs.values():
            pairs[entry] = device
    return pairs


def _adopt(
    entry: Listed, listing: Sequence[Listed], known: Mapping[str, Device], host: Host
) -> Device:
    index = parse_device_name(entry.name)[1] or 0
    while f"{entry.backend}:{index}" in known:
        index += 1
    # Vulkan counts all that the driver might lend, which can be more than the host has left.
    shared = entry.integrated and entry.memory_bytes <= host.cpu.memory_bytes * 1.1
    free_bytes = min(entry.free_bytes, host.cpu.free_bytes) if shared else entry.free_bytes
    device_id = f"{entry.backend}:{index}"
    device = Device(
        device_id, entry.product, entry.memory_bytes, free_bytes, entry.integrated, shared
    )
    # A child's mask goes by PCI order, which CUDA's own is only among like cards.
    in_order = entry.backend == "rocm" or len({other.product for other in listing}) == 1
    return replace(
        device, mask_entry=masks.entry_for(entry.name, host.environ) if in_order else None
    )


def _also_called(device: Device, entry: Listed) -> Device:
    products = dict.fromkeys([device.name, *device.other_names, entry.product])
    name, *other_names = sorted(products, key=lambda product: " GPU 0x" in product)
    aliases = tuple(dict.fromkeys([*device.aliases, entry.name]))
    return replace(device, name=name, other_names=tuple(other_names), aliases=aliases)


def _under_all_masks(
    device: Device, vulkan: Mapping[Path, Mapping[str, str]], environ: Mapping[str, str]
) -> Device:
    """A card that one mask hides stays hidden from every back end."""
    reason = device.hidden_by
    if device.backend not in VENDOR_BACKENDS.values():
        # No mask's number can be tied to this card, so none can be said to grant it.
        for variable in masks.VENDOR_MASKS.get(device.vendor, ()):
            if variable in environ:
                reason = reason or f"{variable} is set, and may not include it"
    unlisted = not any(device.id in names for names in vulkan.values())
    if masks.VULKAN in environ and unlisted and (vulkan or not environ[masks.VULKAN]):
        reason = reason or masks.hiding(masks.VULKAN, environ)
    return replace(device, hidden_by=reason)
