"""A catalog of GPUs, for planning on a machine that is described instead of probed.

A description is a line such as `4xRTX-6000-Ada` or `Strix-Halo+RX-7900-XTX`. Discovery does not
use the catalog, so a GPU need not be listed here to be served on.
"""

import difflib
import re
from dataclasses import dataclass, replace

from berth.errors import InputError
from berth.hardware.inventory import (
    VENDOR_BACKENDS,
    Cpu,
    Device,
    Inventory,
    Links,
    infer_vendor,
    matches_accelerator_type,
)
from berth.utils.units import GIB, MIB

MAX_DEVICES = 16384
_DEFAULT_CORES_PER_GPU = 8
_DEFAULT_GPU_MIB = 24 * 1024


@dataclass(frozen=True)
class GpuSpec:
    """One model of GPU.

    Attributes:
        memory_mib: The memory that nvidia-smi reports, less what the driver reserves.
        fabric_size: How many GPUs share NVLink or xGMI in the usual server, or 0.
        host_gib: The host's memory if the GPU is integrated, or 0.
    """

    name: str
    memory_mib: int
    architecture: str | None = None
    fabric_size: int = 0
    host_gib: int = 0

    @property
    def backend(self) -> str:
        return VENDOR_BACKENDS.get(infer_vendor("", self.name), "cuda")


# Each GPU has its factory setting for ECC, which takes a sixteenth of GDDR memory.
GPUS = {
    "B200": GpuSpec("NVIDIA B200", 183359 - 735, "sm_100", 8),
    "H200": GpuSpec("NVIDIA H200", 143771 - 614, "sm_90", 8),
    "H100": GpuSpec("NVIDIA H100 80GB HBM3", 81559 - 478, "sm_90", 8),
    "H100-NVL": GpuSpec("NVIDIA H100 NVL", 95830 - 509, "sm_90", 2),
    "H100-PCIe": GpuSpec("NVIDIA H100 PCIe", 81559 - 551, "sm_90"),
    "A100-80GB": GpuSpec("NVIDIA A100-SXM4-80GB", 81920 - 768, "sm_80", 8),
    "A100-40GB": GpuSpec("NVIDIA A100-SXM4-40GB", 40960 - 620, "sm_80", 8),
    "A100-PCIe": GpuSpec("NVIDIA A100 80GB PCIe", 81920 - 768, "sm_80"),
    "A40": GpuSpec("NVIDIA A40", 46068 - 609, "sm_86"),
    "A10": GpuSpec("NVIDIA A10", 23028 - 439, "sm_86"),
    "A10G": GpuSpec("NVIDIA A10G", 23028 - 439, "sm_86"),
    "L40S": GpuSpec("NVIDIA L40S", 46068 - 609, "sm_89"),
    "L4": GpuSpec("NVIDIA L4", 23034 - 469, "sm_89"),
    "T4": GpuSpec("Tesla T4", 15360 - 448, "sm_75"),
    "V100-32GB": GpuSpec("Tesla V100-SXM2-32GB", 32768 - 274, "sm_70", 8),
    "V100-16GB": GpuSpec("Tesla V100-SXM2-16GB", 16384 - 240, "sm_70", 8),
    "P100": GpuSpec("Tesla P100-PCIE-16GB", 16384 - 115, "sm_60"),
    "P40": GpuSpec("Tesla P40", 24438, "sm_61"),
    "RTX-PRO-6000": GpuSpec("NVIDIA RTX PRO 6000 Blackwell", 97887 - 635, "sm_120"),
    "RTX-6000-Ada": GpuSpec("NVIDIA RTX 6000 Ada Generation", 49140 - 629, "sm_89"),
    "RTX-6000-Ada-ECC": GpuSpec("NVIDIA RTX 6000 Ada Generation", 46068 - 609, "sm_89"),
    "RTX-5000-Ada": GpuSpec("NVIDIA RTX 5000 Ada Generation", 32760 - 530, "sm_89"),
    "RTX-4000-Ada": GpuSpec("NVIDIA RTX 4000 Ada Generation", 20475 - 450, "sm_89"),
    "RTX-A6000": GpuSpec("NVIDIA RTX A6000", 49140 - 629, "sm_86"),
    "RTX-5090": GpuSpec("NVIDIA GeForce RTX 5090", 32607 - 500, "sm_120"),
    "RTX-4090": GpuSpec("NVIDIA GeForce RTX 4090", 24564 - 450, "sm_89"),
    "RTX-4080": GpuSpec("NVIDIA GeForce RTX 4080", 16376 - 434, "sm_89"),
    "RTX-4070-Ti": GpuSpec("NVIDIA GeForce RTX 4070 Ti", 12282 - 400, "sm_89"),
    "RTX-3090": GpuSpec("NVIDIA GeForce RTX 3090", 24576 - 430, "sm_86"),
    "RTX-3080": GpuSpec("NVIDIA GeForce RTX 3080", 10240 - 400, "sm_86"),
    "RTX-3070": GpuSpec("NVIDIA GeForce RTX 3070", 8192 - 400, "sm_86"),
    "GB10": GpuSpec("NVIDIA GB10", 124610, "sm_121", host_gib=122),
    "MI300X": GpuSpec("AMD Instinct MI300X OAM", 196592, "gfx942", 8),
    "MI210": GpuSpec("AMD Instinct MI210", 65520, "gfx90a"),
    "R9700": GpuSpec("AMD Radeon AI PRO R9700", 32624, "gfx1201"),
    "RX-7900-XTX": GpuSpec("AMD Radeon RX 7900 XTX", 24560, "gfx1100"),
    "RX-7800-XT": GpuSpec("AMD Radeon RX 7800 XT", 16368, "gfx1101"),
    "Strix-Halo": GpuSpec("AMD Radeon 8060S Graphics", 98304, "gfx1151", host_gib=124),
    "M4-Max": GpuSpec("Apple M4 Max", 98304, host_gib=128),
}
_ALIASES = {"A100": "A100-80GB", "V100": "V100-32GB", "H100-80GB": "H100", "H100-SXM": "H100"}
_ALIASES |= {"DGX-Spark": "GB10", "8060S": "Strix-Halo"}
_BRANDS = ("nvidia", "geforce", "tesla", "amd", "radeon", "instinct", "apple")


def parse_spec(spec: str) -> Inventory:
    """Build the machine that a line describes, such as `2xH100+32 cores+256GiB RAM`."""
    gpus: list[GpuSpec] = []
    cores = host_bytes = 0
    for term in map(str.strip, re.split(r"[+,]", spec)):
        if match := re.fullmatch(r"(?i)([1-9][0-9]{0,3})[ -]?cores?", term):
            cores = int(match[1])
        elif match := re.fullmatch(r"(?i)([1-9][0-9]{0,5})[ -]?Gi?B[ -]?RAM", term):
            host_bytes = int(match[1]) * GIB
        elif term.lower() != "cpu":
            # The lookahead keeps `7900XT` from being read as 7900 of a GPU named T.
            match = re.match(r"(?i)([0-9]{1,9}) ?[x\u00d7*](?!tx?$) ?", term)
            count, name = (int(match[1]), term[match.end() :]) if match else (1, term)
            if not 0 < count <= MAX_DEVICES - len(gpus):
                message = f"--hardware {spec!r} has a bad count. Give from 1 to {MAX_DEVICES} GPUs."
                raise InputError(message, code="invalid_hardware")
            gpus += [_lookup_gpu(name, spec)] * count

    default = make_default_cpu([gpu.memory_mib * MIB for gpu in gpus])
    integrated_host_bytes = max((gpu.host_gib for gpu in gpus), default=0) * GIB
    host_bytes = host_bytes or integrated_host_bytes or default.memory_bytes
    cpu = Cpu(cores or default.cores, host_bytes, host_bytes)
    return Inventory(cpu, _make_devices(gpus, cpu))


def make_default_cpu(device_bytes: list[int]) -> Cpu:
    """Return a host that is large enough never to limit a plan for GPUs of these sizes."""
    memory_bytes = max(64 * GIB, 2 * sum(device_bytes))
    return Cpu(max(16, _DEFAULT_CORES_PER_GPU * len(device_bytes)), memory_bytes, memory_bytes)


def _make_devices(gpus: list[GpuSpec], cpu: Cpu) -> tuple[Device, ...]:
    devices = []
    last_index: dict[str | GpuSpec, int] = {}  # It counts within each backend and each model.
    for gpu in gpus:
        index = last_index[gpu.backend] = last_index.get(gpu.backend, -1) + 1
        position = last_index[gpu] = last_index.get(gpu, -1) + 1
        is_integrated, memory_bytes = gpu.host_gib > 0, gpu.memory_mib * MIB
        device = Device(
            id=f"{gpu.backend}:{index}",
            name=gpu.name,
            memory_bytes=memory_bytes,
            free_bytes=min(memory_bytes, cpu.free_bytes) if is_integrated else memory_bytes,
            integrated=is_integrated,
            shared_memory=is_integrated,
            architecture=gpu.architecture,
            links=Links(f"{gpu.name}/{position // gpu.fabric_size}" if gpu.fabric_size else None),
            other_names=tuple(key for key, listed in GPUS.items() if listed is gpu),
            mask_entry=str(index),
        )
        devices.append(device)
    return tuple(devices)


def make_declared_devices(accelerator_type: str | None, ids: list[str]) -> list[Device]:
    """Describe GPUs that Ray was told about and no probe finds, from Ray's label alone."""
    label = accelerator_type or "a GPU"
    matches = (gpu for gpu in GPUS.values() if matches_accelerator_type(gpu.name, label))
    gpu = next(matches, GpuSpec(label, _DEFAULT_GPU_MIB))
    memory_bytes = gpu.memory_mib * MIB
    device = Device("", gpu.name, memory_bytes, memory_bytes, architecture=gpu.architecture)
    return [replace(device, id=f"{gpu.backend}:{index}", mask_entry=index) for index in ids]


def lookup_architecture(product: str) -> str | None:
    """Return the architecture of a GPU of which only the name is known, if it is in the catalog."""
    by_name = {_simplify_name(name): gpu for key, gpu in GPUS.items() for name in (key, gpu.name)}
    gpu = by_name.get(_simplify_name(product))
    return gpu.architecture if gpu else None


def _simplify_name(name: str) -> str:
    """Drop case, punctuation and brands, so that `GeForce RTX 4090` equals `4090`."""
    words = re.split(r"[\W_]+", name.lower())
    return re.sub(r"^(rtx|rx)", "", "".join(word for word in words if word not in _BRANDS))


def _lookup_gpu(name: str, spec: str) -> GpuSpec:
    """Find a GPU by any of its names, or make a generic one from a size such as `24GiB`."""
    match = re.fullmatch(r"(?i)([0-9]{1,4}(?:\.[0-9]{1,3})?) ?Gi?B", name)
    if match and (memory_mib := int(float(match[1]) * 1024)):
        return GpuSpec(f"{match[1]} GiB GPU", memory_mib)
    spellings = {gpu.name: key for key, gpu in reversed(GPUS.items())}
    spellings |= {key: key for key in GPUS} | _ALIASES
    keys = {_simplify_name(spelling): key for spelling, key in spellings.items()}
    if key := keys.get(_simplify_name(name)):
        return GPUS[key]
    close = difflib.get_close_matches(_simplify_name(name), keys, 1)
    hint = f" (did you mean {keys[close[0]]}?)" if close else ""
    raise InputError(
        f"--hardware {spec!r} is not a file, and {name!r} is not a known GPU{hint}. Give any GPU "
        f"by its size, as in 2x24GiB, or name one of: {', '.join(GPUS)}.",
        code="invalid_hardware",
    )
