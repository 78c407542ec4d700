from dataclasses import replace

import pytest

from berth.controller.prepare_machine import read_described_machine
from berth.errors import InputError
from berth.hardware.selectors import select_devices

MACHINE = read_described_machine("3xRTX-4090+RTX-3090+Strix-Halo", None)[0]
MACHINE = replace(
    MACHINE, devices=(replace(MACHINE.devices[0], uuid="GPU-12ab34cd-ef"), *MACHINE.devices[1:])
)
CARDS = ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]


@pytest.mark.parametrize(
    ("selectors", "ids"),
    [
        ("gpu", [*CARDS, "rocm:0"]),
        ("3,1", ["cuda:3", "cuda:1"]),
        ("1-3", CARDS[1:]),
        ("CUDA:0-1", CARDS[:2]),
        ("Rocm0", ["rocm:0"]),
        ("vulkan0,VULKAN4", ["cuda:0", "rocm:0"]),
        ("gpu-12AB34cd", ["cuda:0"]),
        ("Integrated", ["rocm:0"]),
        ("discrete", CARDS),
        ("3090", ["cuda:3"]),
        ("rtx 4090", CARDS[:3]),
        ("radeon", ["rocm:0"]),
        ("cpu", []),
    ],
)
def test_a_selector_includes_what_it_would_exclude(selectors, ids):
    words = selectors.split(",")
    assert [device.id for device in select_devices(MACHINE, words).devices] == ids
    left = {device.id for device in select_devices(MACHINE, (), words).devices}
    assert left == {*CARDS, "rocm:0"} - set(ids)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ((["cuda:7"],), "matches nothing"),
        ((["2-9"],), "matches nothing"),
        (((), ["h100"]), "matches nothing"),
        ((["0"],), "could mean cuda:0 or rocm:0"),
        ((["ROCm0"], (), "vulkan"), "contradicts --backend vulkan"),
        ((["cpu"], (), "cuda"), "contradicts"),
        ((["3090"], ["discrete"]), "No device is left"),
    ],
)
def test_refusals_list_what_exists(arguments, problem):
    with pytest.raises(InputError, match=problem) as refusal:
        select_devices(MACHINE, *arguments)
    assert "rocm:0, ROCm0, Vulkan4: AMD Radeon 8060S" in str(refusal.value)


def test_an_unplugged_egpu_can_still_be_excluded():
    alone = read_described_machine("Strix-Halo", None)[0]
    assert select_devices(alone, (), ["discrete"]).devices == alone.devices
