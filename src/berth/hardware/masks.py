"""Visibility masks such as CUDA_VISIBLE_DEVICES: applying inherited ones, and writing a child's.

Each `apply_` function follows its driver's rules. It returns every device: first the visible ones,
in the order in which the driver numbers them, and then the others, with `hidden_by` set.
"""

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

# ROCR and oneAPI are needed because an empty Level Zero mask, or older HIP mask, hides nothing.
CPU_ONLY_ENV = {CUDA: "", HIP: "", ROCR: "", VULKAN: "", ONEAPI: "*:cpu"}
VENDOR_MASKS = {"nvidia": (CUDA,), "amd": (ROCR, HIP, CUDA), "intel": (LEVEL_ZERO, ONEAPI)}


def make_child_env(devices: Sequence[Device]) -> dict[str, str]:
    """Return variables that show a process only these devices, or `{}` if no mask can do that."""
    entries = [device.mask_entry for device in devices if device.mask_entry is not None]
    backends = {device.backend for device in devices}
    if len(entries) < len(devices) or len(backends) > 1:
        return {}
    mask = ",".join(entries)
    return {
        "cuda": {CUDA_ORDER: "PCI_BUS_ID", CUDA: mask},
        "rocm": {HIP: mask, CUDA: mask},  # vLLM refuses to start if the two differ.
        "xpu": {LEVEL_ZERO: mask, ONEAPI: "level_zero:*"},
    }.get(backends.pop(), {})


def infer_mask_entry(name: str, environ: Mapping[str, str]) -> str | None:
    """Return the mask entry of a GPU known only by a name like `CUDA1` under the inherited mask."""
    backend, index = parse_device_name(name)
    variables = {"cuda": (CUDA,), "rocm": (HIP, CUDA)}.get(backend)
    if not variables or index is None:
        return None
    mask = next((environ[key].split(",") for key in variables if key in environ), None)
    return str(index) if mask is None else next(iter(mask[index:]), None)


def describe_hidden(variable: str, environ: Mapping[str, str]) -> str:
    """Return the `hidden_by` clause of a device that this mask hides."""
    return f"{variable}={environ[variable][:80]!r} hides it"


def apply_cuda_mask(
    devices: Sequence[Device], gpus: Sequence[Device], environ: Mapping[str, str]
) -> list[Device]:
    """Apply CUDA's mask. `gpus` are the whole GPUs, in CUDA's order.

    The mask ends at its first invalid entry. Naming a GPU shows all of its MIG instances.
    """
    if CUDA not in environ:
        return list(devices)
    entries = environ[CUDA].split(",")
    by_uuid = entries[0].strip().startswith(("GPU-", "MIG-"))
    known = list({device.id: device for device in [*gpus, *devices]}.values())
    named: list[Device] = []
    for entry in entries:
        device = _find_by_uuid(entry, known) if by_uuid else _find_by_index(entry, gpus)
        if device is None:
            break
        if device in named:  # CUDA fails to initialize if a device is named twice.
            named = []
            break
        named.append(device)
    visible = [d for chosen in named for d in devices if chosen.id in (d.id, d.card_id)]
    return _hide_others(devices, visible, CUDA, environ)


def apply_rocm_masks(devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
    """Apply ROCR's mask, and then HIP's or else CUDA's, whose indexes count what is left."""

    def apply(variable: str, listed: Sequence[Device]) -> list[Device]:
        if variable not in environ:
            return list(listed)
        usable = [device for device in listed if not device.hidden_by]
        visible: list[Device] = []
        for entry in environ[variable].split(","):
            by_uuid = entry.strip().upper().startswith("GPU-")
            device = _find_by_uuid(entry, usable) if by_uuid else _find_by_index(entry, usable)
            if device is None or (device in visible and variable == ROCR):
                break
            visible.append(device)
        return _hide_others(listed, visible, variable, environ)

    # A child inherits ROCR's mask, so the indexes of its HIP mask count within that one.
    indexed = [replace(d, mask_entry=str(index)) for index, d in enumerate(apply(ROCR, devices))]
    return apply(HIP if HIP in environ else CUDA, indexed)


def apply_intel_masks(devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
    """Apply Level Zero's mask, which never reorders, and then oneAPI's selector to the rest."""
    devices = [replace(device, mask_entry=str(index)) for index, device in enumerate(devices)]
    if environ.get(LEVEL_ZERO, "").strip() not in ("", "default"):
        named = [_find_by_index(entry, devices) for entry in environ[LEVEL_ZERO].split(",")]
        devices = _hide_others(devices, [d for d in devices if d in named], LEVEL_ZERO, environ)
    if not environ.get(ONEAPI):
        return devices
    usable = [device for device in devices if not device.hidden_by]
    terms = [term.strip().lower() for term in environ[ONEAPI].split(";")]
    accepting = [term for term in terms if not term.startswith("!")] or ["*:*"]
    discarding = [term[1:] for term in terms if term.startswith("!")]
    visible = [
        device
        for index, device in enumerate(usable)
        if _matches_oneapi(index, accepting) and not _matches_oneapi(index, discarding)
    ]
    return _hide_others(devices, visible, ONEAPI, environ)


def _matches_oneapi(index: int, terms: Iterable[str]) -> bool:
    return any(
        backend in ("level_zero", "*") and entry.partition(".")[0] in ("*", "gpu", str(index))
        for backend, _, entries in (term.partition(":") for term in terms)
        for entry in entries.split(",")
    )


def _find_by_index(entry: str, devices: Sequence[Device]) -> Device | None:
    """Read the leading digits of an entry and ignore what follows them, as the drivers do."""
    match = re.match(r"\s*\+?([0-9]{1,9})", entry)
    return devices[int(match[1])] if match and int(match[1]) < len(devices) else None


def _find_by_uuid(entry: str, devices: Sequence[Device]) -> Device | None:
    """Return the device whose UUID starts with the entry, if there is exactly one."""
    prefix = entry.strip().lower()
    matches = [device for device in devices if (device.uuid or "").lower().startswith(prefix)]
    return matches[0] if prefix and len(matches) == 1 else None


def _hide_others(
    devices: Sequence[Device], visible: Sequence[Device], variable: str, environ: Mapping[str, str]
) -> list[Device]:
    reason = describe_hidden(variable, environ)
    hidden = [replace(d, hidden_by=d.hidden_by or reason) for d in devices if d not in visible]
    return [*dict.fromkeys(visible), *hidden]
