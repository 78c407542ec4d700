"""The schemas that real clients generate are enforced, or passed over where they are not strict."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from berth.engines.builtin.adapter import BuiltinTranslator
from berth.protocol.errors import ApiError
from berth.protocol.requests import CompletionRequest
from tests.support.tools import DIGIT, WEATHER, closed, tool

CHAT = [{"role": "user", "content": "Hello"}]
HOST = {"type": "string", "format": "hostname", "pattern": r"^(?=.{1,253}\.?$)[a-z.]+$"}


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Side = StrEnum("Side", ["left", "right"])


def schema_of(annotation):
    return TypeAdapter(annotation).json_schema()


def with_format(schema, **options):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema, **options}}
    }


def translate(schema, **options):
    request = CompletionRequest.model_validate({"prompt": "a", **with_format(schema, **options)})
    return BuiltinTranslator().translate(request)


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


@pytest.fixture
def model(make_replayer):
    return make_replayer()


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (schema_of(Pet), {"kind": "dog", "friend": {"kind": "cat"}}, {"kind": "cow"}),
        (
            {"anyOf": [{"type": "number"}, {"type": "string", "pattern": "^(?![.]$)[0-9.]+$"}]},
            1.5,
            ".",
        ),
        ({"type": "number", "minimum": -1.79e308, "maximum": 1.79e308}, -1.5, "1"),
        ({"type": "integer", "format": "uint64", "minimum": 0, "maximum": 2**64 - 1}, 2**62, -1),
        (schema_of(Path), "a/b", 1),
        (closed(a=DIGIT, b=DIGIT) | {"required": [], "minProperties": 1}, {"b": 1}, {}),
        (schema_of(dict[Side, int]), {"right": 1}, {"up": 1}),
        (schema_of(Annotated[int, Field(gt=0)]), 1, 0),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}, []),
        ({"type": "object", "propertyNames": {"pattern": "^a+$"}}, {"aa": 1}, {"b": 1}),
        ({"oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": DIGIT}}, None, 10),
        (
            closed(a={"anyOf": [{"not": {}}, DIGIT]}, b={"$ref": "#/properties/a/anyOf/1"}),
            {"a": 1, "b": 2},
            {"a": 1, "b": "2"},
        ),
        (
            closed(title=DIGIT, default={"const": {"title": 1}}),
            {"title": 1, "default": {"title": 1}},
            {},
        ),
        ({"$schema": "http://json-schema.org/schema#", **DIGIT}, 9, 10),
    ],
)
def test_a_generated_schema_is_enforced(model, schema, valid, invalid):
    assert not translate(schema).ignored_fields
    request = model.prepare(**with_format(schema))
    jsonschema.Draft202012Validator(schema).validate(valid)
    assert model.allows(request, json.dumps(valid))
    assert not model.allows(request, json.dumps(invalid))


def test_a_tag_with_a_default_must_be_written(model):
    assert not model.allows(model.prepare(**with_format(schema_of(Pet))), "{}")


@pytest.mark.parametrize(
    ("schema", "keyword", "valid"),
    [
        (HOST, "pattern", "a.b"),
        ({"oneOf": [{"$ref": "#/$defs/a"}, {"type": "number"}], "$defs": {"a": DIGIT}}, "oneOf", 1),
        ({"oneOf": [closed(k={"enum": [1, 2]}), closed(k={"const": 2.0})]}, "oneOf", {"k": 1}),
        ({"oneOf": [DIGIT, closed(a={"$ref": "#/oneOf/0"}), DIGIT]}, "oneOf", {"a": 1}),
        (closed(tags=schema_of(set[int])), "uniqueItems", {"tags": [1]}),
        (DIGIT | {"not": {"const": 3}}, "not", 1),
        (closed(a=DIGIT, b=DIGIT) | {"required": [], "minProperties": 2}, "minProperties", {}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_reported_or_if_strict_refused(
    model, schema, keyword, valid
):
    for options in ({}, {"strict": False}):
        translated = translate(schema, **options)
        assert translated.ignored_fields == (f"response_format.{keyword}",)
        request = model.prepare(**translated.body)
        assert model.allows(request, json.dumps(valid)) and not model.allows(request, "[]")
    with pytest.raises(ApiError, match="set strict to false") as caught:
        model.prepare(**translate(schema, strict=True).body)
    assert caught.value.param == "response_format"


def test_a_union_is_reported_once_references_make_it_too_large_to_check():
    union = {"anyOf": [closed(kind={"const": i}) for i in range(200)]}
    field = {"oneOf": [{"$ref": "#/$defs/union"}, {"type": "null"}]}
    for count, ignored in ((2, ()), (200, ("response_format.oneOf",))):
        schema = {"prefixItems": [field] * count, "$defs": {"union": union}}
        assert translate(schema).ignored_fields == ignored


def test_a_string_may_escape_any_character_but_not_half_of_one(model):
    request = model.prepare(**with_format({"type": "string"}))
    assert model.allows(request, json.dumps("\xe9\U0001f600"))
    assert not model.allows(request, json.dumps("\ud83d"))


@pytest.mark.parametrize(
    ("parameters", "allowed", "refused"),
    [
        (closed(host=HOST), {"host": "a.b"}, {"host": "a b"}),
        (closed(a={"type": "string", "pattern": "[^]"}), {"a": "b"}, {"a": 1}),
        (closed(a={"required": True}), {"a": 1}, []),
        (closed(a={"$ref": "#/$defs/missing"}), {"a": 1}, []),
    ],
)
def test_a_tool_that_is_not_strict_keeps_what_can_be_enforced(model, parameters, allowed, refused):
    tools = [WEATHER, tool("send", parameters), tool("now")]
    request = model.prepare(messages=CHAT, tools=tools)
    assert model.allows(request, call("send", allowed)) and model.allows(request, call("now", {}))
    assert not model.allows(request, call("send", refused))
    assert not model.allows(request, call("weather", {"city": 1}))
    with pytest.raises(ApiError, match=r"tools\[1\]"):
        model.prepare(messages=CHAT, tools=[WEATHER, tool("send", parameters, strict=True)])


@pytest.mark.parametrize("name", ["strin", 3])
def test_an_unknown_type_is_refused_even_if_the_schema_is_not_strict(model, name):
    schema = closed(a={"type": name})
    for fields in (with_format(schema, strict=False), {"tools": [tool("send", schema)]}):
        with pytest.raises(ApiError, match="type"):
            model.prepare(messages=CHAT, **fields)


@pytest.mark.parametrize("thinks", [True, False])
def test_reasoning_may_come_before_a_format_only_if_thinking_is_on(model, thinks):
    fields = {"split_reasoning": True, "chat_template_kwargs": {"enable_thinking": thinks}}
    request = model.prepare(messages=CHAT, **with_format(DIGIT), **fields)
    assert model.allows(request, "7") and model.allows(request, "<think></think>7") == thinks


def test_a_token_may_span_the_text_that_all_calls_begin_with(make_replayer):
    opening = '\n{"name": "weather", "arguments": '
    model = make_replayer(words=["<tool_call>", opening])
    request = model.prepare(messages=CHAT, tools=[WEATHER, tool("now")])
    assert model.allows(request, call("weather", {"city": "Oslo"}))


def test_a_chain_of_references_that_would_crash_the_compiler_is_refused(model):
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)} | {"7000": DIGIT}
    with pytest.raises(ApiError, match="too complex"):
        model.prepare(**with_format({"$ref": "#/$defs/0", "$defs": chain}))
