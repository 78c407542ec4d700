"""The devices that llama.cpp's ggml backends can reach, from `llama-server --list-devices`.

This is the only probe for Vulkan, and it gives the names that llama.cpp's `--device` takes.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from berth.errors import BerthError
from berth.hardware.inventory import Device, parse_device_name
from berth.hardware.probes.host import Host, run_command
from berth.utils.units import MIB

_SIZE = r"([0-9]{1,20}) MiB"
_DEVICE_LINE = re.compile(rf"(?m)^[ \t-]+([A-Za-z]+\d*) *: (.*) \({_SIZE}, {_SIZE} free\)\s*$")
_VULKAN_BANNER = re.compile(r"ggml_vulkan: (\d+) = .*\| uma: ([01])")
# For a build that prints no banner, only the product name shows that a GPU is integrated.
_INTEGRATED_NAME = re.compile(r"(?i)\bGraphics\b|\bRadeon(\(TM\))? \d{3,4}[MS]\b|\b(GB10|Orin)\b")
_DISCRETE_NAME = re.compile(r"(?i)\b(RX|PRO|Instinct|[AB]\d{2,3}M?)\b")


def list_ggml_devices(
    server: Path, env: Mapping[str, str], host: Host
) -> tuple[list[Device], list[str]]:
    """Run `server` with the extra variables `env`, and return its devices and any warnings."""
    command = [str(server), "--list-devices"]
    try:
        output = run_command(command, {**host.environ, **env}, host.timeout_seconds)
    except BerthError as error:
        return [], [f"{server} --list-devices {error}, so that build will not be used on a GPU."]
    failures = re.findall(r"failed to initialize (\w+: [^\r\n]*)", output)
    return parse_listing(output), [f"{server} could not start {text}." for text in failures]


def parse_listing(output: str) -> list[Device]:
    """Return the accelerators in the program's output, ignoring any other text.

    The id of each is llama.cpp's own name for it, such as `Vulkan0`.
    """
    is_unified = {f"Vulkan{index}": flag == "1" for index, flag in _VULKAN_BANNER.findall(output)}
    devices: dict[str, Device] = {}
    for device_id, product, total_mib, free_mib in _DEVICE_LINE.findall(output):
        if parse_device_name(device_id)[0] in ("cpu", "blas") or not int(total_mib):
            continue
        by_name = bool(_INTEGRATED_NAME.search(product) and not _DISCRETE_NAME.search(product))
        integrated = is_unified.get(device_id, by_name or product.startswith("Apple"))
        total, free = int(total_mib) * MIB, int(free_mib) * MIB
        devices[device_id] = Device(device_id, product.strip(), total, min(free, total), integrated)

    # Windows may list a GPU a second time, through Direct3D.
    native = [device.name for device in devices.values() if "Direct3D" not in device.name]
    return [
        device
        for device in devices.values()
        if device.name in native or not any(product in device.name for product in native)
    ]
