"""`--device`, `--exclude-device` and `--backend`, which mean the same for every engine."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from berth.errors import InputError
from berth.hardware.inventory import (
    VENDOR_BACKENDS,
    Device,
    Inventory,
    matches_accelerator_type,
    normalize_backend,
    parse_device_name,
)
from berth.utils.units import format_size

_COMMON_BACKENDS = ("cpu", *VENDOR_BACKENDS.values(), "vulkan")
_MOST_LISTED = 16
_SHORTEST_PRODUCT_NUMBER = 3  # `4090` is a product, where `7` is a card that is not there


@dataclass(frozen=True)
class DeviceSelection:
    devices: tuple[Device, ...]  # in the order named
    cpu_allowed: bool
    backend: str | None  # the only one that may be used
    named_backends: tuple[str, ...]  # `Vulkan0` asks for Vulkan where there is a choice
    excluded: Mapping[str, str]  # device id -> why


def select_devices(
    inventory: Inventory,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    backend: str | None = None,
) -> DeviceSelection:
    backend = backend and _known_backend(backend, inventory)
    chosen: dict[str, Device] = {}
    for selector in include:
        chosen |= {device.id: device for device in _included(selector, inventory, backend)}
    if not include:
        chosen = {device.id: device for device in inventory.devices}

    left_out = {device.id: device.hidden_by or "" for device in inventory.hidden}
    for selector in exclude:
        for device in _matching("--exclude-device", selector, inventory, backend):
            left_out.setdefault(device.id, f"--exclude-device {selector} leaves it out")
    for device in inventory.devices:
        if backend and backend not in device_backends(device):
            left_out.setdefault(device.id, f"--backend {backend} does not reach it")
        if device.id not in chosen:
            left_out.setdefault(device.id, f"--device {','.join(include)} leaves it out")

    devices = tuple(device for device in chosen.values() if device.id not in left_out)
    cpu_wanted = any(map(_is_cpu, include)) if include else backend in (None, "cpu")
    cpu_allowed = cpu_wanted and not any(map(_is_cpu, exclude))
    if not devices and not cpu_allowed:
        reasons = "; ".join(f"{name}: {why}" for name, why in [*left_out.items()][:4])
        option = f"--backend {backend}" if backend else "--device and --exclude-device"
        raise _refusal(f"No device is left by {option}{reasons and f' ({reasons})'}", inventory)
    named = [name for name in map(_backend_in, include) if name in _all_backends(inventory)]
    return DeviceSelection(devices, cpu_allowed, backend, tuple(dict.fromkeys(named)), left_out)


def device_backends(device: Device) -> set[str]:
    return {parse_device_name(name)[0] for name in (device.id, *device.aliases)}


def _all_backends(inventory: Inventory) -> set[str]:
    return set(_COMMON_BACKENDS).union(*map(device_backends, inventory.devices))


def _known_backend(word: str, inventory: Inventory) -> str:
    known = _all_backends(inventory) - {"drm"}
    if normalize_backend(word) not in known:
        raise InputError(f"--backend is {word!r}; give one of {', '.join(sorted(known))}.")
    return normalize_backend(word)


def _is_cpu(selector: str) -> bool:
    return selector.lower() in ("cpu", "none")  # llama.cpp's word for it


def _backend_in(selector: str) -> str:
    return parse_device_name(re.sub(r"-[0-9]+$", "", selector))[0]


def _included(selector: str, inventory: Inventory, backend: str | None) -> list[Device]:
    named = "cpu" if _is_cpu(selector) else _backend_in(selector)
    matches = _matching("--device", selector, inventory, backend)
    usable = [device for device in matches if not device.hidden_by]
    if backend:
        contradicts = named in _COMMON_BACKENDS and named != backend
        if contradicts or (usable and all(backend not in device_backends(d) for d in usable)):
            raise _refusal(f"--device {selector} contradicts --backend {backend}", inventory)
    hidden = [device for device in matches if device.hidden_by]
    if hidden and (not usable or _numbers(selector)):
        problem = f"--device {selector} names {hidden[0].id}, but {hidden[0].hidden_by}"
        raise _refusal(problem, inventory)
    if not matches and named != "cpu":
        raise _refusal(f"--device {selector} matches nothing", inventory)
    return usable


def _numbers(selector: str) -> tuple[str, range] | None:
    """`2`, `0-3`, `cuda:2` or `cuda:0-3`."""
    match = re.fullmatch(r"(?:([a-z]+):)?([0-9]{1,6})(?:-([0-9]{1,6}))?", selector.lower())
    if not match:
        return None
    return normalize_backend(match[1] or ""), range(int(match[2]), int(match[3] or match[2]) + 1)


def _matching(
    option: str, selector: str, inventory: Inventory, backend: str | None
) -> list[Device]:
    """A kind of device may match nothing, as when an eGPU is unplugged. A name must match."""
    word = selector.lower()
    known = [*inventory.devices, *inventory.hidden]
    if _is_cpu(word):
        return []
    if word in ("gpu", "all"):
        return known
    if word in ("integrated", "igpu", "discrete", "dgpu"):
        return [device for device in known if device.integrated == word.startswith("i")]
    if word.startswith("type:"):
        return [
            d
            for d in known
            if any(matches_accelerator_type(n, word[5:]) for n in (d.name, *d.other_names))
        ]
    if word in VENDOR_BACKENDS:
        return [device for device in known if device.vendor == word]
    if normalize_backend(word) in _COMMON_BACKENDS:
        return [device for device in known if normalize_backend(word) in device_backends(device)]

    numbers = _numbers(word)
    cards = [_numbered(n, numbers[0], known, backend) for n in numbers[1]] if numbers else []
    if not (cards and all(cards)):
        cards = [_named(word, known)]
    for devices in cards:
        if len({device.card_id for device in devices}) > 1:
            meanings = " or ".join(device.id for device in devices[:_MOST_LISTED])
            raise _refusal(f"{option} {selector} could mean {meanings}", inventory)
    if all(cards):
        return [device for devices in cards for device in devices]

    part = _squeezed(word)
    is_product = not numbers or (word.isdigit() and len(word) >= _SHORTEST_PRODUCT_NUMBER)
    products = [d for d in known if part and is_product and _has_part(d, part)]
    if not products:
        raise _refusal(f"{option} {selector} matches nothing", inventory)
    return products


def _numbered(
    number: int, prefix: str, known: Sequence[Device], backend: str | None
) -> list[Device]:
    """By id. Under a back end that no id carries, such as Vulkan, by that back end's numbers."""
    wanted = prefix or backend
    by_id = [device for device in known if parse_device_name(device.id)[1] == number]
    by_alias = [
        device
        for device in known
        if (wanted or "", number) in map(parse_device_name, device.aliases)
    ]
    own = [device for device in by_id if device.backend == wanted]
    return own or by_alias or ([] if prefix else by_id)


def _named(word: str, known: Sequence[Device]) -> list[Device]:
    def is_named(device: Device) -> bool:
        uuid = (device.uuid or "").lower()
        names = (device.id, *device.aliases, device.pci_address or "")
        by_uuid = len(word) >= 8 and (uuid.startswith(word) or uuid[4:].startswith(word))
        return by_uuid or word in map(str.lower, names)

    backend, number = parse_device_name(word)
    exact = [device for device in known if is_named(device)]
    if exact or number is None or "." in word:
        return exact
    # llama.cpp's spelling of an id, where no build has been asked for its own names.
    unlisted = (d for d in known if not any(parse_device_name(a)[0] == backend for a in d.aliases))
    return [device for device in unlisted if parse_device_name(device.id) == (backend, number)]


def _squeezed(text: str) -> str:
    return re.sub(r"\((r|tm)\)|[\W_]", "", text.lower())


def _has_part(device: Device, part: str) -> bool:
    products = (device.name, *device.other_names, device.architecture or "")
    return any(part in _squeezed(product) for product in products)


def _refusal(problem: str, inventory: Inventory) -> InputError:
    lines = [f"{problem}. This machine has:", f"  cpu: {inventory.cpu.name}"]
    for device in inventory.devices[:_MOST_LISTED]:
        kind = "integrated" if device.integrated else "discrete"
        names = ", ".join(dict.fromkeys([device.id, *device.aliases]))
        lines.append(f"  {names}: {device.name}, {format_size(device.memory_bytes)}, {kind}")
    if more := len(inventory.devices[_MOST_LISTED:]):
        lines.append(f"  and {more} more")
    return InputError("\n".join([*lines, *inventory.warnings]))
