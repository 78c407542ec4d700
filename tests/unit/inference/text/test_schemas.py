"""The schemas that real clients generate are enforced, or passed over where they are not strict."""

import functools
import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pytest
from pydantic import UUID4, Base64Str, BaseModel, Field, TypeAdapter

from berth.engines.builtin.adapter import BuiltinTranslator
from berth.inference.text.json_rules import MAX_OPTIONAL_PROPERTIES
from berth.inference.text.reply_rules import OutputConstraint
from berth.protocol.errors import ApiError
from berth.protocol.requests import CompletionRequest
from tests.support.replies import get_grammars
from tests.support.scripted_model import AGENT_TEMPLATE
from tests.support.tools import DIGIT, WEATHER, closed, tool

CHAT = [{"role": "user", "content": "Hello"}]
HOST = {"type": "string", "format": "hostname", "pattern": r"^(?=.{1,253}\.?$)[a-z.]+$"}
NESTED = functools.reduce(lambda items, _: {"items": items}, range(70), {})
TEXT = {"type": "string"}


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
        (schema_of(bytes), "a", 1),
        (schema_of(Base64Str), "YQ==", 1),
        (schema_of(UUID4), str(UUID(int=1, version=4)), str(UUID(int=1, version=1))),
        (schema_of(dict[UUID, int]), {str(UUID(int=1)): 1}, {"a": 1}),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, {"aa": 1}, {"aaa": 1}),
        ({"propertyNames": {"anyOf": [{"const": "a"}, {"const": "b"}]}}, {"b": 1}, {"c": 1}),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**63 - 1, 2**63),
        ({"const": 2**53 + 1}, 2**53 + 1, 2**53),
        ({"$ref": "#digit", "$defs": {"a": DIGIT | {"$anchor": "digit"}}}, 9, 10),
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


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (TEXT, r'"caf\u00e9 \/ \uD83D\ude00 \u003c"', r'"\ud83d"'),
        (TEXT | {"maxLength": 3}, r'"\u00e9\/\ud83d\ude00"', r'"\u00e9\/ab"'),
        (TEXT | {"pattern": "^caf.$"}, r'"caf\u00e9"', r'"caf\u000a"'),
        (TEXT | {"pattern": "^[a-zà-ÿ/]+$", "maxLength": 2}, r'"\/\u00FF"', r'"\/\u0100"'),
        (TEXT | {"pattern": "^[😀-😎]$"}, r'"\ud83d\ude0e"', r'"\ud83d\ude0f"'),
        ({"enum": ["café", "a/b"]}, r'"caf\u00e9"', r'"caf\u00e8"'),
        (closed(**{"é/": DIGIT}), r'{"\u00e9\/": 1}', r'{"\u00e9": 1}'),
        ({"type": "object"}, r'{"\/": ["\/"]}', r'{"\x": 1}'),
        (
            closed(a=DIGIT) | {"additionalProperties": True},
            '{"a":1,"b":[]}',
            r'{"a":1,"\u0061":[]}',
        ),
    ],
)
def test_a_string_may_use_any_escape_for_a_character_that_it_may_have(
    model, schema, allowed, refused
):
    request = model.prepare(**with_format(schema))
    assert model.allows(request, allowed) and not model.allows(request, refused)


def test_an_argument_keeps_its_escapes(model):
    request = model.prepare(messages=CHAT, tools=[WEATHER])
    output = call("weather", {"city": "café/"}).replace('/"', r'\/"')
    (parsed,) = model.reply(request, output)["tool_calls"]
    assert json.loads(parsed["function"]["arguments"]) == {"city": "café/"}


def listing(*names, **keywords):
    """Return the schema of an object that lists digits, and says nothing of other keys."""
    return {"type": "object", "properties": dict.fromkeys(names, DIGIT), **keywords}


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (schema_of(list[Pet]), [{"kind": "cat"}], [{"kind": "cat", "z": 1}]),
        (listing("a", required=["b"]), {"a": 1, "b": []}, {"a": 1, "b": 1, "z": 1}),
        (listing(), {}, {"z": 1}),
        ({"type": "object"}, {"z": {"y": 1}}, []),
        (listing("a", additionalProperties=True), {"a": 1, "z": 1}, {"a": []}),
        (listing("a", patternProperties={"^b": DIGIT}), {"a": 1, "b": 1, "z": 1}, {"b": []}),
        (listing("a", required=["a"], minProperties=2), {"a": 1, "z": 1}, {"a": 1}),
        ({"anyOf": [listing("a"), listing("b")]}, {"b": 1}, {"a": 1, "b": 1}),
        ({"allOf": [listing("a"), listing("b")]}, {"a": 1, "b": 1}, {"a": 1, "z": 1}),
        (listing("a", anyOf=[listing("b"), listing("c")]), {"a": 1, "c": 1}, {"a": 1, "z": 1}),
        (
            {"$ref": "#/$defs/base", **listing("b"), "$defs": {"base": listing("a")}},
            {"a": 1, "b": 1},
            {"a": 1, "z": 1},
        ),
        (
            {"allOf": [{"properties": {"x": listing(name)}} for name in "ab"]},
            {"x": {"a": 1, "b": 1}},
            {"z": 1},
        ),
    ],
)
def test_an_object_gets_only_the_keys_that_its_schema_names(model, schema, allowed, refused):
    request = model.prepare(**with_format(schema))
    assert model.allows(request, json.dumps(allowed))
    assert not model.allows(request, json.dumps(refused))


def test_closing_the_cases_of_a_union_does_not_hide_that_they_overlap(model):
    with pytest.raises(ApiError, match="oneOf"):
        model.prepare(**with_format({"oneOf": [listing("a", required=["a"]), listing("b")]}))


def test_an_argument_that_lists_no_properties_is_free_form_unless_the_tool_is_strict(model):
    for strict in (False, True):
        request = model.prepare(
            messages=CHAT, tools=[tool("a", closed(b=listing()), strict=strict)]
        )
        assert model.allows(request, call("a", {"b": {"z": 1}})) != strict


def test_an_object_may_have_hundreds_of_optional_properties(model):
    request = model.prepare(**with_format(listing(*map(str, range(500)))))
    assert model.allows(request, json.dumps({"0": 1, "1": 1, "250": 1, "499": 1}))


def test_too_many_optional_properties_are_refused_at_once_or_in_a_tool_not_enforced(model):
    schema = closed(a=listing(*map(str, range(MAX_OPTIONAL_PROPERTIES + 1))))
    with pytest.raises(ApiError, match="1025 optional properties, and the limit") as caught:
        model.prepare(**with_format(schema))
    assert (caught.value.status, caught.value.param) == (400, "response_format")
    request = model.prepare(messages=CHAT, tools=[tool("send", schema)])
    assert model.allows(request, call("send", {"a": {"7": 1}}))


@pytest.mark.parametrize(
    ("parameters", "allowed", "refused"),
    [
        (closed(host=HOST), {"host": "a.b"}, {"host": "a b"}),
        (closed(a={"type": "string", "pattern": "(a"}), {"a": "b"}, {"a": 1}),
        (closed(a={"type": "string", "pattern": "^(?!x).*$"}), {"a": "x"}, {"a": 1}),
        (closed(a={"type": "string", "pattern": r"\bid\b"}), {"a": "id"}, {"a": 1}),
        (closed(a={"type": "object", "required": True}), {"a": {}}, {"a": "1"}),
        (closed(a={"$ref": "#/$defs/missing"}, b=DIGIT), {"a": 1, "b": 1}, {"a": 1, "b": 10}),
        (closed(a={"$ref": "other.json"}, b=DIGIT), {"a": 1, "b": 1}, {"a": 1, "b": 10}),
        (closed(a={"type": "int"}) | {"type": "dict"}, {"a": 1}, {"a": "1"}),
        (closed(a={"type": "ARRAY", "items": {"type": "STRING"}}), {"a": ["b"]}, {"a": [1]}),
        (closed(a={"type": "strin"}, b={"type": 3}), {"a": 1, "b": "c"}, {"a": 1}),
        (closed(a="string", b=None), {"a": "c", "b": 1}, {"a": 1, "b": 1}),
        (closed(a={"type": "string", "maxLength": "9", "enum": []}), {"a": "b"}, {"a": 1}),
        (closed(a={"type": "number", "multipleOf": 1e-12}), {"a": 1}, {"a": "1"}),
        ({"type": "array", "items": DIGIT}, {"a": 1}, []),
        (closed(a={"items": NESTED}), {"b": 1}, []),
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
def test_an_unknown_type_is_refused_in_a_response_format_that_is_not_strict(model, name):
    with pytest.raises(ApiError, match="type"):
        model.prepare(**translate(closed(a={"type": name}), strict=False).body)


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


def test_a_string_with_a_lookahead_is_not_lost_from_an_optional_field(model):
    translated = translate({"anyOf": [HOST, {"type": "null"}]})
    assert translated.ignored_fields == ("response_format.pattern",)
    assert model.allows(model.prepare(**translated.body), '"a.b"')


def test_a_recursive_intersection_is_merged_and_keeps_its_escapes(model):
    child = {"$ref": "#/$defs/node", "required": ["a"]}
    node = {"allOf": [{"$ref": "#/$defs/base"}, {"properties": {"s": TEXT, "child": child}}]}
    schema = {"$ref": "#/$defs/node", "$defs": {"base": listing("a"), "node": node}}
    request = model.prepare(**with_format(schema))
    assert model.allows(request, r'{"child": {"a": 1, "s": "\/", "child": {"a": 2}}}')
    for child in ({}, {"a": 1, "z": 1}):
        assert not model.allows(request, json.dumps({"child": child}))


def test_a_tool_that_is_too_complex_to_compile_takes_any_arguments():
    chain = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}]} for i in range(5000)}
    schema = closed(a={"$ref": "#/$defs/0"}) | {"$defs": chain | {"5000": DIGIT}}
    constraint = OutputConstraint(tools=[tool("send", schema)])
    assert get_grammars().accepts(constraint, call("send", {"b": 1}))


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"minimum": "1"}, '"1" is not a valid value for the keyword minimum'),
        ({"$ref": "#/nowhere"}, "points to no part of it"),
        (schema_of(set[int]), "a grammar cannot enforce its uniqueItems"),
        ({"type": "number", "multipleOf": 1e-12}, "too large for a grammar"),
    ],
)
def test_a_refusal_names_its_cause_in_berths_words(model, schema, words):
    with pytest.raises(ApiError, match=words):
        model.prepare(**with_format(schema))


def test_a_template_that_fails_on_a_tools_schema_gets_a_simpler_one(make_replayer):
    defaults = (
        "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
        "{{ 'default: ' + p.default if p.default is defined }}{% endfor %}{% endfor %}"
    )
    model = make_replayer(template=defaults + AGENT_TEMPLATE)
    parameters = closed(a={"enum": [1, 2], "default": 1})
    request = model.prepare(messages=CHAT, tools=[tool("send", parameters)])
    assert model.allows(request, call("send", {"a": 2}))
    with pytest.raises(ApiError, match="template failed"):
        model.prepare(messages=CHAT, tools=[tool("send", parameters, strict=True)])


def test_required_keys_of_nested_maps_do_not_multiply_the_work(model):
    schema = DIGIT
    for _ in range(12):
        schema = {"type": "object", "required": list("abcdefgh"), "additionalProperties": schema}
    assert not model.allows(model.prepare(**with_format(schema)), "{}")
