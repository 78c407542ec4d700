"""The GPUs that Linux's Direct Rendering Manager (DRM) lists in sysfs, for any vendor."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from berth.hardware.inventory import Links
from berth.utils import sysfs

_PCI_DATABASES = ("usr/share/hwdata/pci.ids", "usr/share/misc/pci.ids")


@dataclass(frozen=True)
class DrmCard:
    """A GPU with a render node. `folder` is its PCI device in sysfs, with links resolved."""

    root: Path
    folder: Path
    render_minor: int

    @property
    def pci_address(self) -> str:
        return self.folder.name

    @property
    def driver(self) -> str:
        return (self.folder / "driver").resolve().name

    @property
    def links(self) -> Links:
        """The PCI topology, from the sysfs path: the host bridge, then each port and switch."""
        path = self.folder.parts
        top = next((i for i, part in enumerate(path) if re.fullmatch(r"pci\w+:\w+", part)), None)
        node = sysfs.read_int(self.folder / "numa_node")
        return Links(
            root_port=None if top is None else path[top + 1],
            host_bridge=None if top is None else path[top],
            numa_node=None if node is None or node < 0 else str(node),
        )

    def lookup_name(self) -> str | None:
        """Find the product name in the system's PCI database, which writes `chip [product]`."""
        vendor, device = (sysfs.read_text(self.folder / name)[2:] for name in ("vendor", "device"))
        entry = rf"(?m)^{vendor}  .*\n(?:[\t#].*\n)*?\t{device}  (.*)"
        for path in _PCI_DATABASES:
            if match := re.search(entry, sysfs.read_text(self.root / path)):
                return match[1].rpartition("[")[2].rstrip("]")
        return None


def list_cards(root: Path, vendor_id: int) -> list[DrmCard]:
    """Return one vendor's GPUs, in PCI order."""
    cards = [
        DrmCard(root, (node / "device").resolve(), minor)
        for minor, node in sysfs.list_numbered(root / "sys/class/drm", "renderD").items()
        if sysfs.read_int(node / "device/vendor") == vendor_id
    ]
    return sorted(cards, key=lambda card: card.pci_address)


def render_node(root: Path, minor: int) -> Path:
    return root / f"dev/dri/renderD{minor}"


def inaccessible_reason(root: Path, node: Path) -> str | None:
    """Return a clause that says why a device node cannot be opened, or None if it can.

    A container's sysfs shows all of the host's GPUs, including those that it was not given.
    """
    path = f"/{node.relative_to(root)}"
    if not node.exists():
        return f"{path} is missing; a container needs it passed in"
    if not os.access(node, os.R_OK | os.W_OK):
        return f"{path} cannot be opened; join the group that owns it"
    return None
