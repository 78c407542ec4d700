import dataclasses
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from berth.config.options import LOAD_OPTIONS, MODEL_OPTIONS, OPTIONS, SERVER_OPTIONS
from berth.config.schemas import deployment_schema, recipe_schema
from berth.config.settings import ServerConfig

RECIPES_GUIDE = Path(__file__).parents[3] / "docs/guides/recipes.md"


def test_names_and_help_come_from_the_field():
    option = OPTIONS["exclude_device"]
    assert (option.flag, option.variable) == ("--exclude-device", "BERTH_EXCLUDE_DEVICE")
    assert option.field_name == "excluded"
    assert option.help == option.json_schema["description"]


def test_every_help_is_a_sentence():
    assert [key for key, o in OPTIONS.items() if not re.fullmatch(r"[A-Z].+\.", o.help)] == []


def test_every_server_setting_is_an_option():
    field_names = {field.name for field in dataclasses.fields(ServerConfig)}
    assert field_names == {option.key for option in SERVER_OPTIONS}


def test_default_as_shown_parses_to_the_real_default():
    shown = [option for option in SERVER_OPTIONS if option.default_text]
    assert shown
    for option in shown:
        default = option.syntax.parse(option.flag, option.default_text)
        assert default == getattr(ServerConfig(), option.key)


def test_load_requests_cannot_set_startup_options():
    excluded = {o.key for o in MODEL_OPTIONS} - {o.key for o in LOAD_OPTIONS}
    assert excluded == {
        "engine_path",
        "trust_files",
        "min_replicas",
        "max_replicas",
        "on_demand",
        "draft",
    }


def test_files_cannot_set_keys_or_trust():
    excluded = OPTIONS.keys() - deployment_schema()["properties"].keys()
    assert excluded == {"api_key", "admin_key", "ray", "drop_flags", "trust_files"}


@pytest.mark.parametrize("written", ["int8", "INT8", "Auto"])
def test_schema_accepts_a_precision_in_any_case(written):
    jsonschema.validate({"source": "m", "precision": written}, recipe_schema())


def test_schemas_accept_the_examples_in_the_docs():
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", RECIPES_GUIDE.read_text())
    examples = [yaml.safe_load(block) for block in blocks]
    assert {"models" in example for example in examples} == {True, False}
    for example in examples:
        schema = deployment_schema() if "models" in example else recipe_schema()
        validator = jsonschema.Draft202012Validator(schema)
        validator.validate(example)
        with pytest.raises(jsonschema.ValidationError):
            validator.validate(example | {"contxt": 1})
