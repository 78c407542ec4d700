"""Visibility masks: what the inherited ones leave, and those that a child gets."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from berth.hardware.inventory import Device, parse_device_name

CUDA = "CUDA_VISIBLE_DEVICES"
CUDA_ORDER = "CUDA_DEVICE_ORDER"
ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
LEVEL_ZERO = "ZE_AFFINITY_MASK"
ONEAPI = "ONEAPI_DEVICE_SELECTOR"
VULKAN = "GGML_VK_VISIBLE_DEVICES"

# An empty ZE_AFFINITY_MASK shows everything, and so does an empty HIP mask in older ROCm.
CPU_ONLY_ENV = {CUDA: "", HIP: "", ROCR: "", VULKAN: "", ONEAPI: "*:cpu"}
VENDOR_MASKS = {"nvidia": (CUDA,), "amd": (ROCR, HIP, CUDA), "intel": (LEVEL_ZERO, ONEAPI)}


def make_child_env(devices: Sequence[Device]) -> dict[str, str]:
    """Shows these devices alone, numbered from 0. Empty where that cannot be said."""
    entries = [device.mask_entry for device in devices if device.mask_entry is not None]
    backends = {device.backend for device in devices}
    if len(entries) < len(devices) or len(backends) > 1:
        return {}
    mask = ",".join(entries)
    return {
        "cuda": {CUDA_ORDER: "PCI_BUS_ID", CUDA: mask},
        "rocm": {HIP: mask, CUDA: mask},  # vLLM refuses them if they differ
        "xpu": {LEVEL_ZERO: mask, ONEAPI: "level_zero:*"},
    }.get(backends.pop(), {})


def entry_for(listed_name: str, environ: Mapping[str, str]) -> str | None:
    """For a card that no probe found, from its number under the inherited mask."""
    backend, number = parse_device_name(listed_name)
    variables = {"cuda": (CUDA,), "rocm": (HIP, CUDA)}.get(backend)
    if not variables or number is None:
        return None
    mask = next((environ[name].split(",") for name in variables if name in environ), None)
    return str(number) if mask is None else next(iter(mask[number:]), None)


def hiding(variable: str, environ: Mapping[str, str]) -> str:
    return f"{variable}={environ[variable][:80]!r} hides it"


def apply_cuda_mask(
    devices: Sequence[Device], cards: Sequence[Device], environ: Mapping[str, str]
) -> list[Device]:
    """`cards` are the whole ones, in CUDA's order. Naming a card grants all of its MIG slices."""
    if CUDA not in environ:
        return list(devices)
    entries = environ[CUDA].split(",")
    by_uuid = entries[0].strip().startswith(("GPU-", "MIG-"))
    known = list({device.id: device for device in [*cards, *devices]}.values())
    named: list[Device] = []
    for entry in entries:
        device = _with_uuid(entry, known) if by_uuid else _numbered(entry, cards)
        if device is None:
            break
        if device in named:  # CUDA then fails to start at all
            named = []
            break
        named.append(device)
    shown = [d for chosen in named for d in devices if chosen.id in (d.id, d.card_id)]
    return _split(devices, shown, CUDA, environ)


def apply_rocm_masks(devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
    """ROCR's mask filters first. HIP's, or else CUDA's, numbers what is left."""

    def under(variable: str, listed: Sequence[Device]) -> list[Device]:
        if variable not in environ:
            return list(listed)
        usable = [device for device in listed if not device.hidden_by]
        shown: list[Device] = []
        for entry in environ[variable].split(","):
            by_uuid = entry.strip().upper().startswith("GPU-")
            device = _with_uuid(entry, usable) if by_uuid else _numbered(entry, usable)
            if device is None or (device in shown and variable == ROCR):
                break
            shown.append(device)
        return _split(listed, shown, variable, environ)

    # A child inherits ROCR's mask, so its HIP mask counts within that one.
    left = [replace(d, mask_entry=str(index)) for index, d in enumerate(under(ROCR, devices))]
    return under(HIP if HIP in environ else CUDA, left)


def apply_intel_masks(devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
    """Level Zero's mask filters without reordering. oneAPI's selector numbers what is left."""
    found = [replace(device, mask_entry=str(index)) for index, device in enumerate(devices)]
    if environ.get(LEVEL_ZERO, "").strip() not in ("", "default"):
        named = [_numbered(entry, found) for entry in environ[LEVEL_ZERO].split(",")]
        found = _split(found, [device for device in found if device in named], LEVEL_ZERO, environ)
    if not environ.get(ONEAPI):
        return found
    usable = [device for device in found if not device.hidden_by]
    terms = [term.strip().lower() for term in environ[ONEAPI].split(";")]
    accepting = [term for term in terms if not term.startswith("!")] or ["*:*"]
    discarding = [term[1:] for term in terms if term.startswith("!")]
    shown = [
        device
        for index, device in enumerate(usable)
        if _oneapi_names(index, accepting) and not _oneapi_names(index, discarding)
    ]
    return _split(found, shown, ONEAPI, environ)


def _oneapi_names(index: int, terms: Iterable[str]) -> bool:
    return any(
        backend in ("level_zero", "*") and entry.partition(".")[0] in ("*", "gpu", str(index))
        for backend, _, entries in (term.partition(":") for term in terms)
        for entry in entries.split(",")
    )


def _numbered(entry: str, devices: Sequence[Device]) -> Device | None:
    """Drivers read the digits, and pass over what follows them."""
    match = re.match(r"\s*\+?([0-9]{1,9})", entry)
    return devices[int(match[1])] if match and int(match[1]) < len(devices) else None


def _with_uuid(entry: str, devices: Sequence[Device]) -> Device | None:
    prefix = entry.strip().lower()
    matches = [device for device in devices if (device.uuid or "").lower().startswith(prefix)]
    return matches[0] if prefix and len(matches) == 1 else None


def _split(
    devices: Sequence[Device], shown: Sequence[Device], variable: str, environ: Mapping[str, str]
) -> list[Device]:
    """Those shown, in the mask's order, and then the rest, marked as hidden."""
    rest = [device for device in devices if device not in shown]
    hidden = [replace(d, hidden_by=d.hidden_by or hiding(variable, environ)) for d in rest]
    return [*dict.fromkeys(shown), *hidden]
