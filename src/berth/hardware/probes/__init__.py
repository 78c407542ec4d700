"""A probe for each vendor's driver. Each is a generator, so what it found survives a hang."""

from berth.hardware.probes import amd, apple, intel, nvidia
from berth.hardware.probes.host import Probe

PROBES: dict[str, Probe] = {
    "NVIDIA": nvidia.probe,
    "AMD": amd.probe,
    "Intel": intel.probe,
    "Apple": apple.probe,
}
