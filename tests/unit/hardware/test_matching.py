"""Matching llama.cpp's devices to the drivers'. Listings of an APU with an eGPU are composed."""

import pytest

from berth.hardware.discovery import discover
from berth.hardware.selectors import select_devices
from tests.support.drivers import RX_7900_XTX, STRIX_HALO, add_amd, install_nvml, nvidia_card
from tests.support.errors import raises_code
from tests.support.llamacpp import listing_stand_in

APU = "Radeon 8060S Graphics (RADV STRIX_HALO) (131584 MiB, 129781 MiB free)"
EGPU = "AMD Radeon RX 7900 XTX (RADV NAVI31) (24560 MiB, 24524 MiB free)"
ROCM = """Available devices:
  ROCm0: AMD Radeon RX 7900 XTX (24560 MiB, 24524 MiB free)
  ROCm1: AMD Radeon Graphics (98304 MiB, 98100 MiB free)
"""


def vulkan(*entries, newline="\n"):
    lines = [f"  Vulkan{index}: {entry}" for index, entry in enumerate(entries)]
    return newline.join(["Available devices:", *lines, ""])


@pytest.fixture
def apu_with_egpu(root):
    add_amd(root, 3, RX_7900_XTX, 110000)
    add_amd(root, 0xC5, STRIX_HALO, 110501)


def names(inventory):
    return {device.id: set(device.aliases) for device in inventory.devices}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_backends_that_list_in_different_orders_are_matched(discover_with, apu_with_egpu, newline):
    inventory = discover_with(vulkan(APU, EGPU, newline=newline), ROCM)
    assert names(inventory) == {"rocm:0": {"ROCm0", "Vulkan1"}, "rocm:1": {"ROCm1", "Vulkan0"}}
    assert "8060S" in " ".join([inventory.devices[1].name, *inventory.devices[1].other_names])


def test_two_listings_are_merged_even_with_no_driver_probe(discover_with):
    inventory = discover_with(vulkan(APU, EGPU), ROCM)
    assert names(inventory) == {"rocm:0": {"ROCm0", "Vulkan1"}, "rocm:1": {"ROCm1", "Vulkan0"}}
    assert [device.integrated for device in inventory.devices] == [False, True]
    assert inventory.devices[1].free_bytes <= inventory.cpu.free_bytes


def test_a_card_hidden_from_rocm_is_hidden_from_vulkan(discover_with, apu_with_egpu):
    inventory = discover_with(vulkan(APU, EGPU), HIP_VISIBLE_DEVICES="1")
    assert names(inventory) == {"rocm:1": {"Vulkan0"}}
    with raises_code("hidden_device", match="HIP_VISIBLE_DEVICES"):
        select_devices(inventory, ["Vulkan1"])


def test_a_card_hidden_from_vulkan_is_hidden_from_rocm(discover_with, apu_with_egpu):
    assert list(names(discover_with(vulkan(APU), ROCM, GGML_VK_VISIBLE_DEVICES="0"))) == ["rocm:1"]


def test_a_build_that_hides_the_integrated_gpu_is_named(discover_with, apu_with_egpu):
    (warning,) = discover_with(vulkan(EGPU)).warnings
    assert "does not list rocm:1" in warning and "GGML_VK_VISIBLE_DEVICES" in warning


def test_identical_gpus_are_paired_by_free_memory(discover_with, monkeypatch):
    install_nvml(monkeypatch, [nvidia_card("Tesla P40", 24576, 138, used) for used in (0, 20000)])
    listing = vulkan(*(f"Tesla P40 (24438 MiB, {free} MiB free)" for free in (4400, 24144)))
    assert names(discover_with(listing)) == {"cuda:0": {"Vulkan1"}, "cuda:1": {"Vulkan0"}}


def test_cards_that_only_llamacpp_knows_are_masked_only_if_their_order_is_sure(discover_with):
    def entries(*products, **environ):
        listing = "\n".join(
            f"  CUDA{n}: {p} (9000 MiB, 9000 MiB free)" for n, p in enumerate(products)
        )
        return [device.mask_entry for device in discover_with(listing, **environ).devices]

    assert entries("Tesla T4", "Tesla T4", CUDA_VISIBLE_DEVICES="3,1") == ["3", "1"]
    assert entries("Tesla T4", "NVIDIA L4") == [None, None]


def test_the_vulkan_banner_decides_whether_a_gpu_is_integrated(discover_with):
    banner = "ggml_vulkan: 0 = Mali-G720 (panvk) | uma: 1 | fp16: 1\n"
    assert (
        discover_with(banner + vulkan("Mali-G720 (8000 MiB, 8000 MiB free)")).devices[0].integrated
    )


def test_a_build_that_fails_or_hangs_adds_a_warning(root, tmp_path):
    failing = listing_stand_in(tmp_path / "a", "libamdhip64.so: cannot open", status=127)
    blind = listing_stand_in(tmp_path / "b", "ggml_cuda_init: failed to initialize ROCm: no device")
    hanging = listing_stand_in(tmp_path / "c", "")
    hanging.write_text("#!/bin/sh\n/bin/sleep 600\n")
    programs = {program: {} for program in (failing, blind, hanging)}
    first, second, third = discover(programs, root, {"BERTH_PROBE_SECONDS": "2"}).warnings
    assert "libamdhip64" in first and "could not start ROCm" in second and "no answer" in third
