"""An external engine gets schemas that it compiles, and the client hears what they have lost."""

import asyncio
import json
import re

import pytest

from berth.engines.llamacpp.schemas import fit_schema, relax_tools
from berth.engines.llamacpp.translate import LlamaCppTranslator
from berth.engines.vllm.translate import VllmTranslator
from berth.protocol.requests import ChatRequest
from berth.protocol.schema_tools import simplify_tools
from tests.support.tools import DIGIT, FLAG, closed, tool

TEXT, ANY = {"type": "string"}, {"description": "Any value"}
HOST = TEXT | {"pattern": r"^(?=.{1,9}$)\w+$", "maxLength": 9999}


def translate(translator, schema):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    fields = {"messages": [{"role": "user", "content": "Hi"}], "response_format": response_format}
    translated = translator.translate(ChatRequest.model_validate(fields).with_defaults("m", {}))
    sent = translated.body["response_format"]
    return sent.get("json_schema", sent)["schema"], translated.ignored_fields


@pytest.mark.parametrize("translator", [LlamaCppTranslator(), VllmTranslator()])
def test_a_format_is_merged_and_closed_and_keeps_its_descriptions(translator):
    ordinary = closed(a={"$ref": "#/$defs/Digit", "description": "A"}) | {"$defs": {"Digit": DIGIT}}
    assert translate(translator, ordinary) == (ordinary, ())
    parts = [{"type": "object", "properties": {"a": TEXT | {"format": "path"}}}]
    parts += [{"properties": {"b": TEXT | {"pattern": r"\bb"}}, "required": ["b"]}]
    merged = closed(a=TEXT, b=TEXT) | {"required": ["b"]}
    assert translate(translator, {"allOf": parts}) == (merged, ("response_format.pattern",))


@pytest.mark.parametrize(
    ("schema", "fitted", "lost"),
    [
        (HOST, TEXT, ["maxLength", "pattern"]),
        ({"type": "number", "minimum": 0}, {"type": "number"}, ["minimum"]),
        ({"type": "integer", "minimum": 0.5}, {"type": "integer", "minimum": 1}, []),
        (closed(a=True, b={}), closed(a=ANY, b=ANY), []),
        (closed(é=FLAG) | {"additionalProperties": True}, closed(é=FLAG), ["additionalProperties"]),
        ({"allOf": [{"properties": None}, FLAG]}, ANY, ["allOf"]),
        ({"anyOf": [{"not": {}}, FLAG]}, {"anyOf": [FLAG]}, []),
        ({"prefixItems": [FLAG], "items": False}, {"prefixItems": [FLAG]}, []),
        (
            {"type": "object", "propertyNames": {"pattern": "^a"}, "additionalProperties": FLAG},
            {"type": "object", "additionalProperties": {"anyOf": [FLAG]}},
            ["patternProperties"],
        ),
    ],
)
def test_llama_server_gets_only_what_it_enforces(schema, fitted, lost):
    assert fit_schema(schema) == (fitted, lost)


def test_llama_servers_pattern_describes_json_text():
    pattern = fit_schema(TEXT | {"pattern": r"\d.$"})[0]["pattern"]
    assert all(re.fullmatch(pattern, json.dumps(text)[1:-1]) for text in ("a1é", '1"'))
    assert not any(re.fullmatch(pattern, text) for text in ('1"', "1\\", "ab"))


@pytest.mark.parametrize("simplify", [simplify_tools, relax_tools])
def test_a_refused_tool_loses_only_what_may_not_compile(simplify):
    kept = {"file": TEXT | {"pattern": r"^[a-z]+\.py$", "description": "A file"}, "n": DIGIT}
    given = closed(**kept, host=HOST, size={"type": "int", "maximum": 2**64}) | {"type": "dict"}
    strict = tool("b", closed(host=HOST), strict=True)
    expected = closed(**kept, host=TEXT, size={"type": "integer"})
    assert simplify([tool("a", given), strict]) == [tool("a", expected), strict]


def test_the_definitions_of_simplified_tools_have_different_names():
    tools = [
        tool("a", closed(a={"$ref": "#/$defs/x"}) | {"$defs": {"x": x}}) for x in (DIGIT, FLAG)
    ]
    first, second = (each["function"]["parameters"]["$defs"] for each in simplify_tools(tools))
    assert [*first.values(), *second.values()] == [DIGIT, FLAG] and first.keys() != second.keys()


def test_vllm_loses_a_maps_key_pattern_only_beside_what_xgrammar_refuses():
    keyed = {"type": "object", "propertyNames": {"pattern": "^a"}, "additionalProperties": FLAG}
    assert translate(VllmTranslator(), closed(a=keyed))[1] == ()
    schema, lost = translate(VllmTranslator(), closed(a=keyed, b=DIGIT | {"multipleOf": 2}))
    assert lost == ("response_format.propertyNames",) and "pattern" not in str(schema)


def test_llama_server_allows_any_key_in_place_of_more_properties_than_it_compiles():
    for count, expected in ((500, []), (1000, ["properties"])):
        properties = {f"p{index}": DIGIT for index in range(count)}
        assert fit_schema({"type": "object", "properties": properties})[1] == expected
        assert fit_schema({"properties": properties}, must_compile=True)[1] == ["properties"]


@pytest.mark.parametrize(
    ("translator", "error"),
    [
        (LlamaCppTranslator(), b"JSON schema conversion failed: Unrecognized schema"),
        (VllmTranslator(), b"Grammar error: Invalid type: int while processing json-schema:///"),
    ],
)
def test_a_refusal_is_repaired_unless_the_tool_is_strict_and_then_reworded(translator, error):
    def repair(**options):
        body = {"tools": [tool("a", closed(a={"type": "int"}), **options)]}
        return asyncio.run(translator.repair_request(body, error, None))

    assert repair() == {"tools": [tool("a", closed(a={"type": "integer"}))]}
    assert repair(strict=True) is None
    assert "cannot compile the schema" in str(translator.client_error(error))


def test_an_argument_named_like_a_reference_is_no_longer_listed_after_a_refusal():
    body = {"tools": [tool("a", closed(**{"$ref": FLAG, "b": FLAG}))]}
    repaired = asyncio.run(LlamaCppTranslator().repair_request(body, b"type_error.302", None))
    assert repaired == {"tools": [tool("a", closed(b=FLAG) | {"additionalProperties": True})]}


def test_required_keys_of_nested_maps_do_not_multiply_a_schema():
    schema = FLAG
    for _ in range(12):
        schema = {"type": "object", "required": list("abcdefgh"), "additionalProperties": schema}
    fitted, lost = fit_schema(schema)
    assert not lost and list(fitted["properties"]) == list("abcdefgh")
    assert len(json.dumps(fitted)) < 10**4


def test_vllm_gets_a_pattern_without_the_format_that_would_replace_it():
    schema = TEXT | {"pattern": "^0.*$"}
    assert translate(VllmTranslator(), schema | {"format": "uuid"}) == (schema, ())
