import subprocess

import pynvml
import pytest

from tests.support.drivers import GIB, MIB, install_nvml, nvidia_card, write_files


def h100(**more):
    return nvidia_card("NVIDIA H100 80GB HBM3", 81559, 478, **more)


def ids(devices):
    return [device.id for device in devices]


def test_memory_is_what_cuda_sees_and_any_name_is_a_gpu(discover_with, monkeypatch):
    future = nvidia_card("NVIDIA Z900", 500000, 1000, 2000, capability=(14, 0))
    install_nvml(monkeypatch, [h100(), future])
    first, second = discover_with().devices
    assert (first.id, first.memory_bytes, first.free_bytes) == ("cuda:0", 81081 * MIB, 81081 * MIB)
    assert (second.free_bytes, second.compute_capability) == (497000 * MIB, 140)


def test_unified_memory_is_the_hosts(discover_with, monkeypatch):
    install_nvml(monkeypatch, [nvidia_card("NVIDIA GB10", None)])
    (device,) = discover_with().devices
    assert (device.memory_bytes, device.free_bytes) == (124 * GIB, 110 * GIB)
    assert device.integrated and device.shared_memory


def test_mig_instances_replace_their_gpu(discover_with, monkeypatch):
    sizes = [(40448, 1), (40448, 1), (9984, 2)]  # two compute instances share the first's memory
    slices = [nvidia_card("NVIDIA H100 MIG", mib, instance=instance) for mib, instance in sizes]
    denied = {"DeviceGetMemoryInfo": pynvml.NVML_ERROR_NO_PERMISSION}
    install_nvml(monkeypatch, [h100(slices=slices, fails=denied), h100(), h100(slices=[])])
    inventory = discover_with()
    assert ids(inventory.devices) == ["cuda:0.0", "cuda:0.1", "cuda:0.2", "cuda:1"]
    assert [d.free_bytes // MIB for d in inventory.devices[:3]] == [20224, 20224, 9984]
    assert inventory.devices[2].mask_entry == slices[2].uuid
    assert "no instances" in inventory.hidden[0].hidden_by
    assert ids(discover_with(CUDA_VISIBLE_DEVICES=slices[2].uuid).devices) == ["cuda:0.2"]


def test_links_may_connect_gpus_that_are_not_adjacent(discover_with, monkeypatch):
    install_nvml(monkeypatch, [h100(nvlink=a, bridge=b) for a, b in ("ax", "bx", "by", "ay")])
    links = [device.links for device in discover_with().devices]
    assert [link.fabric for link in links] == ["cuda:0", "cuda:1", "cuda:1", "cuda:0"]
    assert [link.host_bridge for link in links] == ["cuda:0", "cuda:0", "cuda:2", "cuda:2"]


@pytest.mark.parametrize(
    ("mask", "visible"),
    [
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("3,1", [1, 3]),
        ("0,2,-1,1", [0, 2]),
        ("0,9,1", [0]),
        ("1gpu2,2", [1, 2]),
        ("1,1", []),
        ("GPU-0000000c", [2]),
        ("GPU-0000000b,2", [1]),
        ("GPU-0000", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(discover_with, monkeypatch, mask, visible):
    install_nvml(monkeypatch, [h100() for _ in range(4)])
    inventory = discover_with(CUDA_VISIBLE_DEVICES=mask)
    assert [device.mask_entry for device in inventory.devices] == list(map(str, visible))
    assert len(inventory.hidden) == 4 - len(visible)
    assert all("CUDA_VISIBLE_DEVICES" in device.hidden_by for device in inventory.hidden)


def test_a_mask_over_different_gpus_counts_fastest_first(discover_with, monkeypatch, tmp_path):
    source = """
    #include <stdio.h>
    int cuInit(int flags) { return 0; }
    int cuDeviceGetCount(int *count) { *count = 2; return 0; }
    int cuDeviceGet(int *device, int ordinal) { *device = 2 - ordinal; return 0; }
    int cuDeviceGetPCIBusId(char *bus, int size, int device) {
        snprintf(bus, size, "0000:%02X:00.0", device); return 0; }
    """
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source.encode(), check=True)
    install_nvml(monkeypatch, [nvidia_card("Tesla P40", 24576), h100()])
    masked = {"CUDA_VISIBLE_DEVICES": "0", "LD_LIBRARY_PATH": str(tmp_path)}
    assert ids(discover_with(**masked).devices) == ["cuda:1"]
    assert ids(discover_with(**masked, CUDA_DEVICE_ORDER="PCI_BUS_ID").devices) == ["cuda:0"]


def test_a_card_that_fell_off_the_bus_keeps_its_number(discover_with, monkeypatch):
    lost = h100(fails={"DeviceGetName": pynvml.NVML_ERROR_GPU_IS_LOST})
    install_nvml(monkeypatch, [lost, h100()])
    inventory = discover_with()
    assert ids(inventory.devices) == ["cuda:1"] and "cuda:0 did not answer" in inventory.warnings[0]


@pytest.mark.parametrize(("call", "found"), [("Init", 0), ("DeviceGetP2PStatus", 2)])
def test_a_driver_that_hangs_adds_a_warning(discover_with, monkeypatch, call, found):
    released = install_nvml(monkeypatch, [h100(), h100()], hangs_in=call)
    inventory = discover_with(BERTH_PROBE_SECONDS="0.5")
    released.set()
    assert len(inventory.devices) == found and "not answering" in inventory.warnings[0]


def test_a_missing_driver_is_reported_only_if_there_is_a_gpu(discover_with, root, monkeypatch):
    def absent():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", absent)
    assert discover_with().warnings == ()
    write_files(root / "sys/bus/pci/devices/a", {"vendor": "0x10de", "class": "0x030200"})
    assert "nvidia-smi" in discover_with().warnings[0]
