import json
from dataclasses import replace

import pytest

from berth.errors import InputError
from berth.hardware.hardware_file import load_hardware
from tests.support.drivers import GIB, STRIX_HALO, add_amd, install_nvml, nvidia_card

CARD = {"id": "cuda:0", "name": "NVIDIA H100 80GB HBM3", "memory_bytes": 80 * GIB}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_devices_writes_is_read_back(look, root, monkeypatch, tmp_path, encoding):
    install_nvml(monkeypatch, [nvidia_card("NVIDIA H200", 143771, 614, 9, nvlink=1) for _ in "ab"])
    add_amd(root, 0xC5, STRIX_HALO, 110501)
    inventory = look("  CUDA0: NVIDIA H200 (143157 MiB, 143000 MiB free)")
    (tmp_path / "box").write_text(json.dumps(inventory.to_json()), encoding)
    assert load_hardware(str(tmp_path / "box")) == replace(inventory, listings={})


def test_three_keys_are_enough(tmp_path):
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
    with pytest.raises(InputError, match=rf"box\.json.*{problem}"):
        load_hardware(str(path))


@pytest.mark.parametrize("spec", ["4xRTX-6000-Ada", "4 x rtx 6000 ada", "2x6000ada+2*RTX_6000_Ada"])
def test_spellings_of_a_spec(spec):
    assert load_hardware(spec) == load_hardware("4xRTX-6000-Ada")
    assert len(load_hardware(spec).devices) == 4


def test_a_product_number_is_not_a_count():
    assert len(load_hardware("7900XTX+2x7800xt+3xT4").devices) == 6


@pytest.mark.parametrize(
    ("spec", "problem"),
    [("8xH1000", "did you mean H100"), ("0xH100", "from 1 to"), ("999999999xH100", "from 1 to")],
)
def test_a_bad_spec(spec, problem):
    with pytest.raises(InputError, match=problem):
        load_hardware(spec)
