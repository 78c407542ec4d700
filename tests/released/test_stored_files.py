"""Files that were written for or by the first release still load to the same values."""

import json

import jsonschema
import pytest
import yaml

import berth
from berth.errors import InputError
from tests.released.harness import assert_contains, index_settings, load_data, run_json

EXPECTED_MODELS = load_data("stored_files")


def assert_loads_as_released(path, expected_models):
    plan = berth.plan(path, hardware=path.parent / "hardware.json", trust_files=True).to_json()
    for model, expected in zip(plan["models"], expected_models, strict=True):
        settings = {
            setting: f"{value} from {origin.replace(f'{path.parent}/', '')}".strip()
            for setting, (value, origin) in index_settings(model).items()
        }
        assert_contains(model | {"settings": settings}, expected)
    return plan


@pytest.mark.parametrize("name", EXPECTED_MODELS)
def test_file_loads_to_the_released_values(name, files):
    assert_loads_as_released(files / name, EXPECTED_MODELS[name])


def test_recipe_paths_are_relative_to_the_recipe(files):
    plan = assert_loads_as_released(files / "recipe.yaml", EXPECTED_MODELS["recipe.yaml"])
    command = plan["models"][0]["replicas"][0]["command"]
    assert {str(files / "model.gguf"), str(files / "projector.gguf")} <= set(command)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_file_saved_on_windows_loads(encoding, files):
    name = "deployment-lenient.yaml"
    path = files / f"{encoding}.yaml"
    path.write_text((files / name).read_text(), encoding, newline="\r\n")
    expected = json.dumps(EXPECTED_MODELS[name]).replace(name, path.name)
    assert_loads_as_released(path, json.loads(expected))


def test_recipe_with_no_version_loads(files):
    path = files / "unversioned.json"
    path.write_text('{\n\t"source": "./llama",\n\t"context": "1k"\n}')
    assert_loads_as_released(path, [{"name": "unversioned", "context": 1024}])


@pytest.mark.parametrize("line", ["version: 999", "no_such_key: 1", "context: many"])
def test_bad_recipe_is_refused_with_its_line(line, files):
    path = files / "bad.yaml"
    path.write_text(f"source: ./llama\n{line}\n")
    with pytest.raises(InputError, match=r"bad\.yaml:2"):
        berth.plan(path, hardware="H100")


def test_hardware_file_loads_to_what_it_says(files):
    stored = json.loads((files / "hardware.json").read_text())
    inventory = berth.plan(files / "llama", hardware=files / "hardware.json").inventory.to_json()
    assert_contains(inventory, {"cpu": stored["cpu"], "devices": stored["devices"], "warnings": []})


def test_hardware_file_needs_only_id_name_and_memory(files):
    device = {"id": "cuda:0", "name": "NVIDIA L4", "memory_bytes": 24 * 2**30}
    path = files / "minimal-hardware.json"
    path.write_text(json.dumps({"devices": [device]}))
    inventory = berth.plan(files / "llama", hardware=path).inventory.to_json()
    assert_contains(inventory, {"devices": [device]})


@pytest.mark.parametrize("kind", ["recipe", "deployment"])
def test_schema_accepts_the_stored_file(kind, files):
    schema, content = run_json("schema", kind), yaml.safe_load((files / f"{kind}.yaml").read_text())
    assert content.keys() <= schema["properties"].keys()
    jsonschema.Draft202012Validator(schema).validate(content)
    assert not jsonschema.Draft202012Validator(schema).is_valid(content | {"no_such_key": 1})
