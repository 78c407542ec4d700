import json
from dataclasses import replace

import pytest

from berth.hardware.hardware_file import load_hardware
from berth.hardware.inventory import Cpu, Device, Inventory, Links, NumaNode
from tests.support.drivers import GIB, STRIX_HALO, add_amd, install_nvml, nvidia_card
from tests.support.errors import raises_code

CARD = {"id": "cuda:0", "name": "NVIDIA H100 80GB HBM3", "memory_bytes": 80 * GIB}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_inventory_is_read_back_from_its_json(
    discover_with, root, monkeypatch, tmp_path, encoding
):
    install_nvml(monkeypatch, [nvidia_card("NVIDIA H200", 143771, 614, 9, nvlink=1) for _ in "ab"])
    add_amd(root, 0xC5, STRIX_HALO, 110501)
    inventory = discover_with("  CUDA0: NVIDIA H200 (143157 MiB, 143000 MiB free)")
    (tmp_path / "box").write_text(json.dumps(inventory.to_json()), encoding)
    assert load_hardware(str(tmp_path / "box")) == replace(inventory, listings={})


def test_a_device_needs_only_an_id_a_name_and_its_memory(tmp_path):
    (tmp_path / "box.json").write_text(
        json.dumps({"devices": [CARD | {"fre_bytes": 1, "name": "NVIDIA\u00a0H100"}]})
    )
    inventory = load_hardware(str(tmp_path / "box.json"))
    assert (inventory.devices[0].free_bytes, inventory.devices[0].architecture) == (
        80 * GIB,
        "sm_90",
    )
    assert inventory.devices[0].name == "NVIDIA H100" and "'fre_bytes'" in inventory.warnings[0]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ('{"devices": [{"id": "cu', "damaged or incomplete"),
        ("[" * 100000, "damaged or incomplete"),
        ({"version": "next", "devices": []}, "version"),
        ({"version": 0, "devices": []}, "version"),
        ({}, "devices: field required"),
        (
            {"devices": [CARD | {"memory_bytes": 80}]},
            r"devices\[0\].memory_bytes: .* unit is bytes",
        ),
        ({"devices": [CARD | {"memory_bytes": True}]}, "should be a number"),
        ({"devices": [CARD | {"free_bytes": 90 * GIB}]}, "more free_bytes"),
        ({"devices": [CARD | {"id": "0; rm"}]}, "such as cuda:0"),
        ({"devices": [CARD, CARD]}, "2 devices have the id cuda:0"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_broken_file_is_refused_by_name(tmp_path, content, problem):
    path = tmp_path / "box.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    code = "file_damaged" if isinstance(content, str) else "file_invalid"
    with raises_code(code, match=rf"box\.json.*{problem}"):
        load_hardware(str(path))


@pytest.mark.parametrize("spec", ["4xRTX-6000-Ada", "4 x rtx 6000 ada", "2x6000ada+2*RTX_6000_Ada"])
def test_different_spellings_of_a_spec_give_the_same_machine(spec):
    assert load_hardware(spec) == load_hardware("4xRTX-6000-Ada")
    assert len(load_hardware(spec).devices) == 4


def test_a_product_number_is_not_a_count():
    assert len(load_hardware("7900XTX+2x7800xt+3xT4").devices) == 6


@pytest.mark.parametrize(
    ("spec", "problem"),
    [("8xH1000", "did you mean H100"), ("0xH100", "from 1 to"), ("999999999xH100", "from 1 to")],
)
def test_an_unknown_gpu_or_a_bad_count_is_refused(spec, problem):
    with raises_code("invalid_hardware", match=problem):
        load_hardware(spec)


@pytest.mark.parametrize("version", [{}, {"version": 1}, {"version": "1"}, {"version": None}])
def test_a_file_of_version_1_or_with_no_version_loads_without_a_warning(tmp_path, version):
    (tmp_path / "box.json").write_text(json.dumps(version | {"devices": [CARD]}))
    inventory = load_hardware(str(tmp_path / "box.json"))
    assert (inventory.devices[0].id, inventory.warnings) == ("cuda:0", ())


def test_a_later_version_is_refused_before_its_keys_are_checked(tmp_path):
    (tmp_path / "box.json").write_text(json.dumps({"version": 2, "devices": "a new layout"}))
    with raises_code("unsupported_version", match=r"box\.json.*version 2"):
        load_hardware(str(tmp_path / "box.json"))


def test_the_json_has_a_version_and_every_known_value():
    memory = {"memory_bytes": 8, "free_bytes": 0}
    links = dict.fromkeys(["fabric", "switch", "root_port", "host_bridge", "numa_node"], "x")
    texts = dict.fromkeys(["architecture", "uuid", "pci_address", "hidden_by", "node"], "y")
    plain = Device("cuda:0", "A", **memory, mask_entry="0")
    full = replace(plain, **texts, links=Links(**links), aliases=("a",), other_names=("b",))
    cpu = Cpu(2, **memory, instruction_sets=("avx2",), nodes=(NumaNode(0, (0, 1), **memory),))
    required = {"id": "cuda:0", "name": "A", **memory, "integrated": False, "shared_memory": False}
    assert Inventory(cpu, (plain,), (full,), ("w",)).to_json() == {
        "version": 1,
        "cpu": {"cores": 2, **memory, "name": "CPU", "instruction_sets": ["avx2"]}
        | {"numa_nodes": [{"id": 0, "cpus": "0-1", **memory}]},
        "devices": [required],
        "hidden": [required | texts | {"links": links, "aliases": ["a"], "other_names": ["b"]}],
        "warnings": ["w"],
    }
