"""Machines that you do not have, from a line such as `4xRTX-6000-Ada` or `Strix-Halo+RX-7900-XTX`.

Only `--hardware` reads this list. Discovery needs no card to be on it.
"""

import difflib
import re
from dataclasses import dataclass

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
_CORES_PER_CARD = 8
_UNKNOWN_CARD_MIB = 24 * 1024


@dataclass(frozen=True)
class Card:
    name: str
    memory_mib: int  # as nvidia-smi reports it, less what the driver reserves
    architecture: str | None = None
    fabric: int = 0  # cards that share NVLink or xGMI in the usual server
    host_gib: int = 0  # for an integrated GPU: the memory of its host


# ECC takes a sixteenth of GDDR memory. Each card is listed as it ships.
CARDS = {
    "B200": Card("NVIDIA B200", 183359 - 735, "sm_100", 8),
    "H200": Card("NVIDIA H200", 143771 - 614, "sm_90", 8),
    "H100": Card("NVIDIA H100 80GB HBM3", 81559 - 478, "sm_90", 8),
    "H100-NVL": Card("NVIDIA H100 NVL", 95830 - 509, "sm_90", 2),
    "H100-PCIe": Card("NVIDIA H100 PCIe", 81559 - 551, "sm_90"),
    "A100-80GB": Card("NVIDIA A100-SXM4-80GB", 81920 - 768, "sm_80", 8),
    "A100-40GB": Card("NVIDIA A100-SXM4-40GB", 40960 - 620, "sm_80", 8),
    "A100-PCIe": Card("NVIDIA A100 80GB PCIe", 81920 - 768, "sm_80"),
    "A40": Card("NVIDIA A40", 46068 - 609, "sm_86"),
    "A10": Card("NVIDIA A10", 23028 - 439, "sm_86"),
    "A10G": Card("NVIDIA A10G", 23028 - 439, "sm_86"),
    "L40S": Card("NVIDIA L40S", 46068 - 609, "sm_89"),
    "L4": Card("NVIDIA L4", 23034 - 469, "sm_89"),
    "T4": Card("Tesla T4", 15360 - 448, "sm_75"),
    "V100-32GB": Card("Tesla V100-SXM2-32GB", 32768 - 274, "sm_70", 8),
    "V100-16GB": Card("Tesla V100-SXM2-16GB", 16384 - 240, "sm_70", 8),
    "P100": Card("Tesla P100-PCIE-16GB", 16384 - 115, "sm_60"),
    "P40": Card("Tesla P40", 24438, "sm_61"),
    "RTX-PRO-6000": Card("NVIDIA RTX PRO 6000 Blackwell", 97887 - 635, "sm_120"),
    "RTX-6000-Ada": Card("NVIDIA RTX 6000 Ada Generation", 49140 - 629, "sm_89"),
    "RTX-6000-Ada-ECC": Card("NVIDIA RTX 6000 Ada Generation", 46068 - 609, "sm_89"),
    "RTX-5000-Ada": Card("NVIDIA RTX 5000 Ada Generation", 32760 - 530, "sm_89"),
    "RTX-4000-Ada": Card("NVIDIA RTX 4000 Ada Generation", 20475 - 450, "sm_89"),
    "RTX-A6000": Card("NVIDIA RTX A6000", 49140 - 629, "sm_86"),
    "RTX-5090": Card("NVIDIA GeForce RTX 5090", 32607 - 500, "sm_120"),
    "RTX-4090": Card("NVIDIA GeForce RTX 4090", 24564 - 450, "sm_89"),
    "RTX-4080": Card("NVIDIA GeForce RTX 4080", 16376 - 434, "sm_89"),
    "RTX-4070-Ti": Card("NVIDIA GeForce RTX 4070 Ti", 12282 - 400, "sm_89"),
    "RTX-3090": Card("NVIDIA GeForce RTX 3090", 24576 - 430, "sm_86"),
    "RTX-3080": Card("NVIDIA GeForce RTX 3080", 10240 - 400, "sm_86"),
    "RTX-3070": Card("NVIDIA GeForce RTX 3070", 8192 - 400, "sm_86"),
    "GB10": Card("NVIDIA GB10", 124610, "sm_121", host_gib=122),
    "MI300X": Card("AMD Instinct MI300X OAM", 196592, "gfx942", 8),
    "MI210": Card("AMD Instinct MI210", 65520, "gfx90a"),
    "R9700": Card("AMD Radeon AI PRO R9700", 32624, "gfx1201"),
    "RX-7900-XTX": Card("AMD Radeon RX 7900 XTX", 24560, "gfx1100"),
    "RX-7800-XT": Card("AMD Radeon RX 7800 XT", 16368, "gfx1101"),
    "Strix-Halo": Card("AMD Radeon 8060S Graphics", 98304, "gfx1151", host_gib=124),
    "M4-Max": Card("Apple M4 Max", 98304, host_gib=128),
}
_ALSO_CALLED = {"A100": "A100-80GB", "V100": "V100-32GB", "H100-80GB": "H100", "H100-SXM": "H100"}
_ALSO_CALLED |= {"DGX-Spark": "GB10", "8060S": "Strix-Halo"}
_BACKENDS = {"amd": "rocm", "apple": "metal"}
_BRANDS = ("nvidia", "geforce", "tesla", "amd", "radeon", "instinct", "apple")


def parse_spec(spec: str) -> Inventory:
    cards: list[Card] = []
    cores = host_bytes = 0
    for term in re.split(r"[+,]", spec):
        term = term.strip()
        if match := re.fullmatch(r"(?i)([1-9][0-9]{0,3})[ -]?cores?", term):
            cores = int(match[1])
        elif match := re.fullmatch(r"(?i)([1-9][0-9]{0,5})[ -]?Gi?B[ -]?RAM", term):
            host_bytes = int(match[1]) * GIB
        elif term.lower() != "cpu":
            # 7900XT is a card, and not 7900 of them.
            match = re.fullmatch(r"(?is)(?:([0-9]{1,9}) ?[x\u00d7*](?!tx?$) ?)?(.*)", term)
            assert match
            count = int(match[1] or 1)
            if not 0 < count <= MAX_DEVICES - len(cards):
                raise InputError(f"--hardware {spec!r}: give from 1 to {MAX_DEVICES} cards.")
            cards += [_card(match[2], spec)] * count

    assumed = make_default_cpu([card.memory_mib * MIB for card in cards])
    with_integrated = max((card.host_gib for card in cards), default=0) * GIB
    host_bytes = host_bytes or with_integrated or assumed.memory_bytes
    cpu = Cpu(cores or assumed.cores, host_bytes, host_bytes)
    return Inventory(cpu, _devices(cards, cpu))


def make_default_cpu(card_bytes: list[int]) -> Cpu:
    """A host that is large enough not to be the limit."""
    memory_bytes = max(64 * GIB, 2 * sum(card_bytes))
    return Cpu(max(16, _CORES_PER_CARD * len(card_bytes)), memory_bytes, memory_bytes)


def _devices(cards: list[Card], cpu: Cpu) -> tuple[Device, ...]:
    devices = []
    numbers: dict[str, int] = {}
    alike: dict[Card, int] = {}
    for card in cards:
        backend = _BACKENDS.get(infer_vendor("", card.name), "cuda")
        number = numbers[backend] = numbers.get(backend, -1) + 1
        position = alike[card] = alike.get(card, -1) + 1
        integrated = bool(card.host_gib)
        memory_bytes = card.memory_mib * MIB
        devices.append(
            Device(
                f"{backend}:{number}",
                card.name,
                memory_bytes,
                min(memory_bytes, cpu.free_bytes) if integrated else memory_bytes,
                integrated,
                integrated,
                card.architecture,
                links=Links(f"{card.name}/{position // card.fabric}" if card.fabric else None),
                other_names=tuple(key for key, listed in CARDS.items() if listed is card),
                mask_entry=str(number),
            )
        )
    return tuple(devices)


def make_declared_devices(accelerator_type: str | None, ids: list[str]) -> list[Device]:
    """For GPUs that Ray was told of and no probe finds. Its label is all there is to go by."""
    label = accelerator_type or "a GPU"
    known = (card for card in CARDS.values() if matches_accelerator_type(card.name, label))
    card = next(known, Card(label, _UNKNOWN_CARD_MIB))
    backend = VENDOR_BACKENDS.get(infer_vendor("", card.name), "cuda")
    size = card.memory_mib * MIB
    return [
        Device(
            f"{backend}:{n}", card.name, size, size, architecture=card.architecture, mask_entry=n
        )
        for n in ids
    ]


def lookup_architecture(product: str) -> str | None:
    """For a described card that gives only its name."""
    keys = {_key(name): card for key, card in CARDS.items() for name in (key, card.name)}
    card = keys.get(_key(product))
    return card.architecture if card else None


def _key(name: str) -> str:
    words = re.split(r"[\W_]+", name.lower())
    return re.sub(r"^(rtx|rx)", "", "".join(word for word in words if word not in _BRANDS))


def _card(name: str, spec: str) -> Card:
    match = re.fullmatch(r"(?i)([0-9]{1,4}(?:\.[0-9]{1,3})?) ?Gi?B", name)
    if match and (memory_mib := int(float(match[1]) * 1024)):
        return Card(f"{match[1]} GiB GPU", memory_mib)
    spellings = {card.name: key for key, card in reversed(CARDS.items())}
    spellings |= {key: key for key in CARDS} | _ALSO_CALLED
    known = {_key(spelling): key for spelling, key in spellings.items()}
    if _key(name) in known:
        return CARDS[known[_key(name)]]
    near = [known[key] for key in difflib.get_close_matches(_key(name), known, 1)]
    raise InputError(
        f"--hardware {spec!r} is not a file, and {name!r} is not a known card"
        f"{f' (did you mean {near[0]}?)' if near else ''}. Give any card by its size, as in "
        f"2x24GiB, or one of: {', '.join(CARDS)}."
    )
