"""A part of a schema can stand alone, whatever it refers to."""

import copy

import jsonschema
import pytest

from berth.protocol.schema_references import extract_subschema
from tests.support.tools import DIGIT, FLAG, array, closed

ROOT = closed(
    digit={"anyOf": [{"type": "null"}, DIGIT]},
    same={"$ref": "#/properties/digit/anyOf/1"},
    flags={"$ref": "#/$defs/a~1b%20c"},
    whole={"$ref": "#"},
    never=False,
    data={"const": {"$ref": "#"}},
) | {"required": [], "$defs": {"a/b c": array({"$ref": "#/$defs/f"}), "f": FLAG, "unused": DIGIT}}


@pytest.mark.parametrize(
    ("name", "valid", "invalid", "num_definitions"),
    [
        ("digit", None, 10, 0),
        ("same", 1, None, 1),
        ("flags", [True], [1], 2),
        ("whole", {"whole": {"same": 1}}, {"whole": {"never": 1}}, 4),
        ("data", {"$ref": "#"}, {}, 0),
    ],
)
def test_a_subschema_takes_along_only_what_it_refers_to(name, valid, invalid, num_definitions):
    root = copy.deepcopy(ROOT)
    schema = extract_subschema(root["properties"][name], root)
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(valid) and not validator.is_valid(invalid)
    assert len(schema.get("$defs", ())) == num_definitions and root == ROOT
