"""Graphics cards as Linux lists them, whatever their vendor."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from berth.hardware import sysfs
from berth.hardware.inventory import Links

_PCI_IDS = ("usr/share/hwdata/pci.ids", "usr/share/misc/pci.ids")


@dataclass(frozen=True)
class Card:
    root: Path
    folder: Path  # its PCI device, with links resolved
    render_minor: int

    @property
    def pci_address(self) -> str:
        return self.folder.name

    @property
    def driver(self) -> str:
        return (self.folder / "driver").resolve().name

    @property
    def links(self) -> Links:
        """A device's path runs from its host bridge through each port and switch above it."""
        path = self.folder.parts
        top = next((i for i, part in enumerate(path) if re.fullmatch(r"pci\w+:\w+", part)), None)
        node = sysfs.read_int(self.folder / "numa_node")
        return Links(
            root_port=None if top is None else path[top + 1],
            host_bridge=None if top is None else path[top],
            numa_node=None if node is None or node < 0 else str(node),
        )

    def listed_name(self) -> str | None:
        """From the system's PCI database, where a product follows its chip, in brackets."""
        vendor, device = (sysfs.read_text(self.folder / name)[2:] for name in ("vendor", "device"))
        entry = rf"(?m)^{vendor}  .*\n(?:[\t#].*\n)*?\t{device}  (.*)"
        for path in _PCI_IDS:
            if match := re.search(entry, sysfs.read_text(self.root / path)):
                return match[1].rpartition("[")[2].rstrip("]")
        return None


def cards(root: Path, vendor_id: int) -> list[Card]:
    """In PCI order."""
    found = [
        Card(root, (node / "device").resolve(), minor)
        for minor, node in sysfs.list_numbered(root / "sys/class/drm", "renderD").items()
        if sysfs.read_int(node / "device/vendor") == vendor_id
    ]
    return sorted(found, key=lambda card: card.pci_address)


def render_node(root: Path, minor: int) -> Path:
    return root / f"dev/dri/renderD{minor}"


def why_closed(root: Path, node: Path) -> str | None:
    """A container's sysfs shows all of the host's cards, including those that it was not given."""
    shown = f"/{node.relative_to(root)}"
    if not node.exists():
        return f"{shown} is missing; a container needs it passed in"
    if not os.access(node, os.R_OK | os.W_OK):
        return f"{shown} may not be opened; join the group that owns it"
    return None
