"""What `llama-server --list-devices` prints."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from berth.errors import BerthError
from berth.hardware.inventory import infer_vendor, parse_device_name
from berth.hardware.probes.host import Host, run_command
from berth.utils.units import MIB

_MIB = r"([0-9]{1,20}) MiB"
_ENTRY = re.compile(rf"(?m)^[ \t-]+([A-Za-z]+\d*) *: (.*) \({_MIB}, {_MIB} free\)\s*$")
_VULKAN_BANNER = re.compile(r"ggml_vulkan: (\d+) = .*\| uma: ([01])")
# The last resort, for builds that print no banner: integrated GPUs are named "... Graphics".
_INTEGRATED_NAME = re.compile(r"(?i)\bGraphics\b|\bRadeon(\(TM\))? \d{3,4}[MS]\b|\b(GB10|Orin)\b")
_DISCRETE_NAME = re.compile(r"(?i)\b(RX|PRO|Instinct|[AB]\d{2,3}M?)\b")


@dataclass(frozen=True)
class Listed:
    name: str  # as `--device` takes it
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


def list_devices(
    server: Path, env: Mapping[str, str], host: Host
) -> tuple[list[Listed], list[str]]:
    """The devices, and warnings."""
    try:
        output = run_command(
            [str(server), "--list-devices"], {**host.environ, **env}, host.patience_seconds
        )
    except BerthError as error:
        return [], [f"{server} --list-devices {error}, so that build is offered no accelerator."]
    failures = re.findall(r"failed to initialize (\w+: [^\r\n]*)", output)
    return parse_listing(output), [f"{server} could not start {text}." for text in failures]


def parse_listing(output: str) -> list[Listed]:
    unified = {f"Vulkan{index}": flag == "1" for index, flag in _VULKAN_BANNER.findall(output)}
    entries: dict[str, Listed] = {}
    for name, product, total_mib, free_mib in _ENTRY.findall(output):
        backend = parse_device_name(name)[0]
        if backend in ("cpu", "blas") or not int(total_mib):
            continue
        by_name = bool(_INTEGRATED_NAME.search(product) and not _DISCRETE_NAME.search(product))
        integrated = unified.get(name, by_name or product.startswith("Apple"))
        free_bytes = min(int(free_mib), int(total_mib)) * MIB
        entries[name] = Listed(name, product.strip(), int(total_mib) * MIB, free_bytes, integrated)

    def is_second_driver(entry: Listed) -> bool:
        """Windows may offer a card again through Direct3D."""
        others = (other for other in entries.values() if "Direct3D" not in other.product)
        return "Direct3D" in entry.product and any(o.product in entry.product for o in others)

    return [entry for entry in entries.values() if not is_second_driver(entry)]
