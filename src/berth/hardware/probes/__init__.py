"""One probe for each vendor's driver.

A probe is a generator, so that the devices it has found are kept if the driver then hangs.
"""

from berth.hardware.probes import amd, apple, intel, nvidia
from berth.hardware.probes.host import Probe

PROBES: dict[str, Probe] = {
    "NVIDIA": nvidia.probe,
    "AMD": amd.probe,
    "Intel": intel.probe,
    "Apple": apple.probe,
}
