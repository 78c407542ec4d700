"""Draws JSON Schemas as pydantic and zod write them, and checks values against them."""

import collections
import copy
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal, NamedTuple, Optional, Union

import jsonschema
import pydantic
from hypothesis import strategies as st
from pydantic import BaseModel, Field, TypeAdapter

from berth.protocol.schema_patterns import is_regular
from berth.protocol.schema_references import ASSERTIONS, walk_schema

NAMES = ["name", "age", "type", "title", "items", "properties", "required", "naïve", "a/b", "$id"]
PATTERNS = [
    *(r"^[A-Z]{2}-\d{3}$", r"^\S+$", r"^[^A-Z]*$", r"^$|^(?:[a-z+/]{2}){1,3}=?$", r"x\-y"),
    *(r"^a\.b.*", r".*\/z$", r"^[à-ÿ😀-😎]{1,3}$", r"^(?:[01]\d|2[0-3]):[0-5]\d$", r'^["\\]\n$'),
]
IRREGULAR_PATTERNS = [r"^(?!x).*$", r"\bid\b", r"^(?=.{1,9}$)[a-z.]+$", r"^(a|b)\1$"]


class Tree(BaseModel):
    value: int
    children: list["Tree"] = []


class Point(NamedTuple):
    x: float
    label: str = ""


_PYDANTIC_TYPES = [
    *(str, int, float, bool, bytes, None, Any, complex, dict, list, Tree, Point, re.Pattern),
    *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta, uuid.UUID),
    *(decimal.Decimal, fractions.Fraction, pathlib.Path, pydantic.FilePath, pydantic.JsonValue),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, pydantic.IPvAnyAddress),
    *(pydantic.UUID1, pydantic.UUID4, pydantic.AnyUrl, pydantic.HttpUrl, pydantic.PostgresDsn),
    *(pydantic.SecretStr, pydantic.SecretBytes, pydantic.Base64Str, pydantic.Base64UrlBytes),
    *(pydantic.PositiveInt, pydantic.NegativeFloat, pydantic.ByteSize, pydantic.AwareDatetime),
    *(pydantic.Json[list[int]], pydantic.ImportString, Literal["a", "é/", 1, True, None]),
    *(enum.StrEnum("Side", ["left", "right"]), enum.IntEnum("Level", ["low", "high"])),
    pydantic.condecimal(max_digits=5, decimal_places=2),
    pydantic.conint(ge=-(2**63), le=2**63 - 1),
    pydantic.conint(gt=-7, lt=1234, multiple_of=5),
    pydantic.confloat(ge=0, le=1),
    pydantic.constr(min_length=2, max_length=5),
    pydantic.constr(pattern=r"^[^<>]+$", max_length=4),
    *(pydantic.constr(pattern=re.compile(each)) for each in PATTERNS + IRREGULAR_PATTERNS),
]
_PYDANTIC_KEYS = [
    *(str, int, uuid.UUID, pydantic.UUID4, datetime.date, pathlib.Path, Literal["a", "b"]),
    *(enum.StrEnum("Key", ["x", "y"]), pydantic.constr(min_length=1, max_length=3)),
    pydantic.constr(pattern="^[a-c]+$"),
]


def _make_model(fields, extra=None, **tag):
    definitions = {
        f"field{index}": (annotation, Field(... if is_required else None, alias=name))
        for index, (name, (annotation, is_required)) in enumerate(fields.items())
    }
    return pydantic.create_model("Model", __config__={"extra": extra}, **tag, **definitions)


def _make_tagged_union(first, second, has_default):
    cases = [
        _make_model(fields, kind=(Literal[tag], tag if has_default else ...))
        for tag, fields in (("cat", first), ("dog", second))
    ]
    return Annotated[cases[0] | cases[1], Field(discriminator="kind")]


def _draw_fields(values):
    fields = st.tuples(values, st.booleans())
    return st.dictionaries(st.sampled_from(NAMES), fields, min_size=1, max_size=4)


def _draw_models(types):
    return st.builds(_make_model, _draw_fields(types), st.sampled_from([None, "forbid", "allow"]))


def _nest_pydantic(types):
    containers = st.sampled_from([list, set, frozenset, collections.deque, Optional])
    return st.one_of(
        st.builds(lambda container, item: container[item], containers, types),
        st.builds(lambda item: pydantic.conlist(item, min_length=1, max_length=3), types),
        st.builds(lambda kind, a, b: kind[a, b], st.sampled_from([tuple, Union]), types, types),
        st.builds(lambda key, value: dict[key, value], st.sampled_from(_PYDANTIC_KEYS), types),
        st.builds(_make_tagged_union, _draw_fields(types), _draw_fields(types), st.booleans()),
        _draw_models(types),
    )


PYDANTIC_SCHEMAS = _draw_models(
    st.recursive(st.sampled_from(_PYDANTIC_TYPES), _nest_pydantic, max_leaves=4)
).map(lambda model: TypeAdapter(model).json_schema())

_TEXT, _SAFE_INTEGER = {"type": "string"}, 2**53 - 1
_ZOD_TYPES = [
    *({}, _TEXT, {"type": "boolean"}, {"type": ["string", "number", "null"]}),
    *({"enum": [1, "x"]}, {"type": "number", "const": 3}, {"type": "null", "const": None}),
    *(_TEXT | {"format": name} for name in ("email", "uri", "uuid", "date-time", "jwt", "binary")),
    *(_TEXT | {"format": "regex", "pattern": each} for each in PATTERNS + IRREGULAR_PATTERNS),
    _TEXT | {"format": "email", "pattern": r"^[a-z_'+\-]+@(?:[a-z]+\.)+[a-z]{2,}$"},
    _TEXT | {"format": "base64", "contentEncoding": "base64", "pattern": "^[a-z+/]*=?$"},
    _TEXT | {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    _TEXT | {"allOf": [{"pattern": r"^a\.b"}, {"pattern": r"\/z$"}]},
    {"allOf": [_TEXT, _TEXT | {"minLength": 1}]},
    {"oneOf": [_TEXT, {"type": "number"}]},
    {"type": "integer", "minimum": -_SAFE_INTEGER, "maximum": _SAFE_INTEGER},
    {"type": "integer", "exclusiveMinimum": 0, "maximum": _SAFE_INTEGER},
    {"type": "integer", "format": "int64"},
    {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
    {"type": "number", "minimum": 0, "exclusiveMaximum": 10, "multipleOf": 0.5},
    {"type": "object", "properties": {}, "additionalProperties": False},
    {"anyOf": [{"type": "null"}, {"$ref": "#"}]},
    {"$ref": "#/definitions/json"},
]
_ZOD_KEYS = [
    *(_TEXT, {"format": "uuid"}, {"enum": ["a", "b"]}, _TEXT | {"minLength": 2, "maxLength": 4}),
    _TEXT | {"pattern": r"^-?\d+(?:\.\d+)?$"},
    {"anyOf": [_TEXT | {"const": "a"}, _TEXT | {"const": "b"}]},
]
_ANY_JSON = {
    "anyOf": [
        {"type": ["string", "number", "boolean", "null"]},
        {"type": "array", "items": {"$ref": "#/definitions/json"}},
    ]
}


def _make_object(fields, **keywords):
    properties = {name: schema for name, (schema, _) in fields.items()}
    required = [name for name, (_, is_required) in fields.items() if is_required]
    return {"type": "object", "properties": properties, "required": required, **keywords}


def _make_zod_union(keyword, first, second):
    cases = {"a": first, "b": second}.items()
    return {keyword: [_make_object({"k": ({"const": k}, True)} | each) for k, each in cases]}


def _make_intersection(first, second):
    others = {name: field for name, field in second.items() if name not in first}
    return {"allOf": [_make_object(first), _make_object(others)]}


def _make_intersection_with_union(first, second):
    others = {name: field for name, field in second.items() if name not in first}
    return {"allOf": [_make_object(first), _make_zod_union("anyOf", others, {})]}


def _draw_objects(schemas):
    fields, others = _draw_fields(schemas), st.sampled_from([False, True, {}, {"type": "number"}])
    return st.builds(_make_object, fields) | st.builds(
        _make_object, fields, additionalProperties=others
    )


def _nest_zod(schemas):
    def draw(**keywords):
        return st.fixed_dictionaries({k: as_strategy(v) for k, v in keywords.items()})

    def as_strategy(value):
        return value if isinstance(value, st.SearchStrategy) else st.just(value)

    pair, fields = st.lists(schemas, min_size=2, max_size=2), _draw_fields(schemas)
    return st.one_of(
        draw(type="array", items=schemas, minItems=st.integers(0, 2), uniqueItems=st.booleans()),
        draw(type="array", prefixItems=pair, items=False, minItems=2, maxItems=2),
        draw(type="array", items=pair, additionalItems=schemas, minItems=2),
        draw(type="array", prefixItems=pair, items=schemas, minItems=st.integers(0, 3)),
        draw(type="object", propertyNames=st.sampled_from(_ZOD_KEYS), additionalProperties=schemas),
        draw(anyOf=pair),
        schemas.map(lambda schema: {"anyOf": [{"not": {}}, schema]}),
        st.builds(_make_zod_union, st.sampled_from(["anyOf", "oneOf"]), fields, fields),
        st.builds(_make_intersection, fields, fields),
        st.builds(_make_intersection_with_union, fields, fields),
        _draw_objects(schemas),
    )


ZOD_SCHEMAS = _draw_objects(st.recursive(st.sampled_from(_ZOD_TYPES), _nest_zod, max_leaves=4)).map(
    lambda schema: schema | {"definitions": {"json": _ANY_JSON}}
)


_JUNK = st.sampled_from(
    [
        *(None, True, False, 0, -1, 1.5, 1e-30, 10**30, "", "int", "dict", "(a", "#", "#/nowhere"),
        *("other.json", [], {}, [None], ["a", "a"], [{}], [[]], {"a": 1}, {"(": {}}, {"$ref": "#"}),
    ]
)


@st.composite
def _spoil(draw, schemas):
    schema = json.loads(json.dumps(draw(schemas)))
    nodes = st.sampled_from(list(walk_schema(schema)))
    for _ in range(draw(st.integers(1, 3))):
        draw(nodes)[draw(st.sampled_from(sorted(ASSERTIONS)))] = copy.deepcopy(draw(_JUNK))
    return schema


SCHEMAS = PYDANTIC_SCHEMAS | ZOD_SCHEMAS
SPOILED_SCHEMAS = _spoil(ZOD_SCHEMAS)  # These have a few keywords with arbitrary values.


def validate(value, schema, unenforced=()):
    """Check a value against a schema, less some keywords. `pattern` means only irregular ones."""
    schema = json.loads(json.dumps(schema))
    for node in walk_schema(schema):
        if isinstance(node.get("items"), list):
            node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
        for keyword in unenforced:
            if keyword != "pattern" or not is_regular(node.get("pattern")):
                node.pop(keyword, None)
    formats = jsonschema.FormatChecker(["uuid", "ipv4"])
    jsonschema.Draft202012Validator(schema, format_checker=formats).validate(value)
