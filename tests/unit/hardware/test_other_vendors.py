import ctypes
import fcntl
import platform
import struct

import pytest

from tests.support.drivers import GIB, MIB, RX_7900_XTX, STRIX_HALO, add_amd, add_card, write_files


def test_an_apu_uses_its_gtt_and_a_discrete_gpu_its_vram(discover_with, root):
    add_amd(root, 3, RX_7900_XTX, 110000)
    add_amd(root, 0xC5, STRIX_HALO, 110501)
    write_files(root, {"usr/share/libdrm/amdgpu.ids": "1586,\t00,\tAMD Radeon 8060S Graphics"})
    card, apu = discover_with().devices
    assert (card.id, card.memory_bytes, card.free_bytes) == ("rocm:0", 24560 * MIB, 24524 * MIB)
    assert (apu.name, apu.architecture) == ("AMD Radeon 8060S Graphics", "gfx1151")
    assert (apu.memory_bytes, apu.integrated, apu.shared_memory) == (96 * GIB, True, True)
    assert not card.integrated


def test_an_apu_with_a_large_carve_out_takes_nothing_from_the_host(discover_with, root):
    sizes = {"mem_info_vram_total": 96 * GIB, "mem_info_gtt_total": 15 * GIB}
    add_amd(root, 0xC5, STRIX_HALO | sizes, 110501)
    (apu,) = discover_with().devices
    assert (apu.memory_bytes, apu.integrated, apu.shared_memory) == (96 * GIB, True, False)


def test_partitions_split_the_memory_and_share_the_xgmi_hive(discover_with, root):
    add_amd(
        root, 0x63, RX_7900_XTX | {"mem_info_vram_total": 192 * GIB}, 90402, hive=7, partitions=4
    )
    devices = discover_with().devices
    assert [(d.memory_bytes, d.links.fabric) for d in devices] == [(48 * GIB, "7")] * 4


@pytest.mark.parametrize(
    ("masks", "entries"),
    [
        ({"ROCR_VISIBLE_DEVICES": "1,2"}, {"rocm:1": "0", "rocm:2": "1"}),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, {"rocm:2": "1"}),
        ({"CUDA_VISIBLE_DEVICES": "2"}, {"rocm:2": "2"}),
        ({"CUDA_VISIBLE_DEVICES": "2", "HIP_VISIBLE_DEVICES": "0"}, {"rocm:0": "0"}),
        ({"ROCR_VISIBLE_DEVICES": "GPU-0000000000abc002"}, {"rocm:1": "0"}),
    ],
)
def test_the_hip_mask_counts_within_the_rocr_mask(discover_with, root, masks, entries):
    for bus in (1, 2, 3):
        add_amd(root, bus, RX_7900_XTX, 110000)
    assert {device.id: device.mask_entry for device in discover_with(**masks).devices} == entries


def test_a_container_has_only_the_cards_passed_in(discover_with, root):
    add_amd(root, 1, RX_7900_XTX, 110000, passed_in=False)
    add_amd(root, 2, RX_7900_XTX, 110000)
    inventory = discover_with()
    assert [(d.id, d.pci_address) for d in inventory.devices] == [("rocm:0", "0000:02:00.0")]
    assert "passed in" in inventory.hidden[0].hidden_by


@pytest.fixture
def intel(root, monkeypatch):
    """An integrated GPU under i915, and a 12 GiB card under xe with 1 GiB in use."""

    def ioctl(descriptor, request, argument):
        if request != 0xC0286440:
            return argument
        _, size, address = struct.unpack("<8xIIQ16x", argument)
        regions = [(0, 64 * GIB, 0), (1, 12 * GIB, GIB)]
        reply = struct.pack("<I4x", 2) + b"".join(struct.pack("<H6xQQ64x", *r) for r in regions)
        ctypes.memmove(address, reply, size)
        return struct.pack("<8xIIQ16x", 1, len(reply), address)

    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    add_card(root, 0, 0x8086, "i915", {"device": "0x4680"})
    add_card(root, 3, 0x8086, "xe", {"device": "0xe20b"})
    write_files(root, {"usr/share/misc/pci.ids": "8086  Intel\n\te20b  Battlemage G21 [Arc B580]"})


def test_intel_gpus_report_their_memory_with_discrete_ones_first(discover_with, intel):
    card, integrated = discover_with().devices
    assert (card.id, card.name, card.free_bytes) == ("xpu:0", "Intel Arc B580", 11 * GIB)
    assert (integrated.memory_bytes, integrated.shared_memory) == (62 * GIB, True)


@pytest.mark.parametrize(
    ("masks", "visible"),
    [
        ({"ZE_AFFINITY_MASK": "1"}, ["xpu:1"]),
        ({"ZE_AFFINITY_MASK": ""}, ["xpu:0", "xpu:1"]),
        ({"ONEAPI_DEVICE_SELECTOR": "!level_zero:0"}, ["xpu:1"]),
        ({"ZE_AFFINITY_MASK": "1", "ONEAPI_DEVICE_SELECTOR": "level_zero:0"}, ["xpu:1"]),
    ],
)
def test_the_oneapi_selector_counts_within_the_level_zero_mask(
    discover_with, intel, masks, visible
):
    assert [device.id for device in discover_with(**masks).devices] == visible


def test_an_apple_gpu_gets_three_quarters_of_a_large_memory(discover_with, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    answer = "machdep.cpu.brand_string: Apple M4 Max\\niogpu.wired_limit_mb: 0\\n"
    write_files(tmp_path, {"sysctl": f"#!/bin/sh\nprintf '{answer}'"})
    (tmp_path / "sysctl").chmod(0o755)
    listing = (
        "  Metal: Apple M4 Max (98304 MiB, 98303 MiB free)\n  BLAS: Accelerate (0 MiB, 0 MiB free)"
    )
    (device,) = discover_with(listing, PATH=str(tmp_path)).devices
    assert (device.id, device.aliases, device.memory_bytes) == ("metal:0", ("Metal",), 93 * GIB)
