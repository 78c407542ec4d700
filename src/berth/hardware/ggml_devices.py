"""The devices that llama.cpp's ggml back ends can reach, from `llama-server --list-devices`.

This is the only probe for Vulkan, and it gives the names that llama.cpp's `--device` takes.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from berth.errors import BerthError
from berth.hardware.inventory import infer_vendor, parse_device_name
from berth.hardware.probes.host import Host, run_command
from berth.utils.units import MIB

_SIZE = r"([0-9]{1,20}) MiB"
_DEVICE_LINE = re.compile(rf"(?m)^[ \t-]+([A-Za-z]+\d*) *: (.*) \({_SIZE}, {_SIZE} free\)\s*$")
_VULKAN_BANNER = re.compile(r"ggml_vulkan: (\d+) = .*\| uma: ([01])")
# For a build that prints no banner, only the product name shows that a GPU is integrated.
_INTEGRATED_NAME = re.compile(r"(?i)\bGraphics\b|\bRadeon(\(TM\))? \d{3,4}[MS]\b|\b(GB10|Orin)\b")
_DISCRETE_NAME = re.compile(r"(?i)\b(RX|PRO|Instinct|[AB]\d{2,3}M?)\b")


@dataclass(frozen=True)
class GgmlDevice:
    """One line of the listing. `name` is what llama.cpp's `--device` takes, such as `Vulkan0`."""

    name: str
    product: str
    memory_bytes: int
    free_bytes: int
    integrated: bool

    @property
    def backend(self) -> str:
        return parse_device_name(self.name)[0]

    @property
    def vendor(self) -> str:
        return infer_vendor(self.backend, self.product)


def list_ggml_devices(
    server: Path, env: Mapping[str, str], host: Host
) -> tuple[list[GgmlDevice], list[str]]:
    """Run `server` with the extra variables `env`, and return its devices and any warnings."""
    command = [str(server), "--list-devices"]
    try:
        output = run_command(command, {**host.environ, **env}, host.timeout_seconds)
    except BerthError as error:
        return [], [f"{server} --list-devices {error}, so Berth gives that build no accelerator."]
    failures = re.findall(r"failed to initialize (\w+: [^\r\n]*)", output)
    return parse_listing(output), [f"{server} could not start {text}." for text in failures]


def parse_listing(output: str) -> list[GgmlDevice]:
    """Return the accelerators in the program's output, ignoring any other text."""
    is_unified = {f"Vulkan{index}": flag == "1" for index, flag in _VULKAN_BANNER.findall(output)}
    devices: dict[str, GgmlDevice] = {}
    for name, product, total_mib, free_mib in _DEVICE_LINE.findall(output):
        if parse_device_name(name)[0] in ("cpu", "blas") or not int(total_mib):
            continue
        by_name = bool(_INTEGRATED_NAME.search(product) and not _DISCRETE_NAME.search(product))
        integrated = is_unified.get(name, by_name or product.startswith("Apple"))
        total, free = int(total_mib) * MIB, int(free_mib) * MIB
        devices[name] = GgmlDevice(name, product.strip(), total, min(free, total), integrated)

    # Windows may list a GPU a second time, through Direct3D.
    native = [device.product for device in devices.values() if "Direct3D" not in device.product]
    return [
        device
        for device in devices.values()
        if device.product in native or not any(product in device.product for product in native)
    ]
