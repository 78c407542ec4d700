"""The grammars of replies, in every tool-call and reasoning format."""

import json
from itertools import permutations

import jsonschema
import pytest

from berth.inference.text.reply_rules import OutputConstraint
from berth.protocol.errors import ApiError
from berth.protocol.output_parser import OutputSyntax
from berth.protocol.reasoning import REASONING_FORMATS
from berth.protocol.structured_output import TextConstraint
from berth.protocol.tool_calls.formats import TOOL_CALL_FORMATS
from tests.support.replies import get_grammars, parse_pieces
from tests.support.tools import closed, tool

FORMATS = {each.name: each for each in TOOL_CALL_FORMATS}
REASONING = {each.name: each for each in REASONING_FORMATS}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
READ = {"properties": {"limit": INTEGER, "offset": INTEGER, "path": STRING}, "required": ["path"]}
NODE = {"type": "object", "properties": {"v": INTEGER, "next": {"$ref": "#/$defs/node"}}}
VARIED = {
    "$defs": {"node": NODE},
    "required": ["unit", "code", "count", "tags", "pair", "tree", "when", "flag"],
    "properties": {
        "unit": {"enum": ["c", "it's", 7, None]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "count": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 9}, {"const": "auto"}]},
        "tags": {"type": "array", "items": STRING | {"maxLength": 2}, "minItems": 1, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [INTEGER, {"type": "boolean"}], "items": False},
        "tree": {"$ref": "#/$defs/node"},
        "when": {"type": ["string", "null"], "format": "date"},
        "flag": {"type": "boolean"},
        "scores": {"type": "object", "additionalProperties": {"type": "number", "maximum": 1}},
        "free text": STRING,
        "never": False,
    },
}
VARIED_ARGUMENTS = {
    **{"flag": False, "unit": "it's", "code": "ab", "count": "auto", "tags": ["é", "x"]},
    **{"tree": {"next": {"v": 2}, "v": 1}, "pair": [1, True], "when": None},
    **{"scores": {"a b": 0.5}, "free text": ' "a"\n\\ <b>\n'},
}
every_format = pytest.mark.parametrize("call_format", FORMATS)
# These formats have the other formats' argument syntaxes.
SYNTAXES = ("hermes", "qwen3_xml", "glm", "deepseek_v32", "gemma4", "lfm2")
every_syntax = pytest.mark.parametrize("call_format", SYNTAXES)


def constrain(call_format, *tools, **options):
    call_format = FORMATS[call_format]
    if not call_format.start_marker:
        options.setdefault("reasoning_format", REASONING[call_format.name])
    return OutputConstraint(tools=tools, tool_call_format=call_format, **options)


def accepts(constraint, *calls, before=""):
    return get_grammars().accepts(
        constraint, before + constraint.tool_call_format.write_calls(calls)
    )


def parse_calls(constraint, text):
    syntax = OutputSyntax(
        tool_call_format=constraint.tool_call_format,
        tools=constraint.tools,
        allows_bare_calls=constraint.allows_bare_calls,
        reasoning_format=constraint.reasoning_format,
    )
    *_, calls, finish_reason = parse_pieces(syntax, [text])
    assert finish_reason == "tool_calls", text
    return [(name, json.loads(arguments)) for name, arguments in calls]


@every_format
@pytest.mark.parametrize("is_required", [False, True])
def test_valid_calls_are_allowed_and_others_are_not(call_format, is_required):
    tools = (tool("read", READ), tool("read_all"), tool("varied", VARIED))
    constraint = constrain(call_format, *tools, requires_tool_call=is_required)
    calls = [("varied", VARIED_ARGUMENTS), ("read_all", {}), ("read", {"path": "a"})]
    assert accepts(constraint, *calls)
    assert not accepts(constrain(call_format, *tools, allows_parallel_calls=False), *calls)
    for wrong in ({}, {"path": "a", "limit": "many"}, {"path": "a", "other": 1}):
        assert not accepts(constraint, ("read", wrong))
    assert not accepts(constraint, ("write", {}))
    if constraint.tool_call_format.start_marker:
        assert accepts(constraint, calls[2], before="Let me see.\n") != is_required


@every_syntax
def test_arguments_come_in_any_order_unless_the_tool_is_strict(call_format):
    values = {"limit": 1, "offset": 2, "path": "a"}
    for keys in permutations(values):
        call = ("read", {key: values[key] for key in keys})
        assert accepts(constrain(call_format, tool("read", READ)), call)
        is_in_order = keys == tuple(values)
        assert accepts(constrain(call_format, tool("read", READ, strict=True)), call) == is_in_order


def test_an_argument_cannot_be_given_twice():
    text = '<tool_call>\n{"name": "read", "arguments": {"path": "a", "path": "b"}}\n</tool_call>'
    assert not get_grammars().accepts(constrain("hermes", tool("read", READ)), text)


@every_syntax
@pytest.mark.parametrize("num_required", [2, 70])
def test_a_tool_may_have_hundreds_of_arguments(call_format, num_required):
    keys = [f"p{index:03}" for index in range(500)]
    schema = {"properties": dict.fromkeys(keys, INTEGER), "required": keys[:num_required]}
    constraint = constrain(call_format, tool("f", schema))
    assert accepts(constraint, ("f", dict.fromkeys([*keys[:num_required], "p499"], 1)))
    assert not accepts(constraint, ("f", {"p499": 1}))


@every_format
@pytest.mark.parametrize("strict", [False, True])
def test_every_random_call_is_parsed_and_valid(call_format, strict):
    constraint = constrain(
        call_format, tool("varied", VARIED, strict=strict), requires_tool_call=True
    )
    outputs = [get_grammars().walk(constraint, seed) for seed in range(3)]
    assert any(outputs)
    for text in filter(None, outputs):
        for _, arguments in parse_calls(constraint, text):
            jsonschema.validate(arguments, VARIED, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date-time", "2024-02-29T23:59:01.5+01:00", "2023-02-29T00:00:00Z"),
        ("time", "08:00:00Z", "24:00:00Z"),
        ("duration", "P1DT2H", "PT"),
        ("email", "a.b@example.org", "a@"),
        ("hostname", "a-b.example", "-a"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
        ("ipv6", "fe80::1:2", "1::2::3"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://example.org/a%20b?c=d#e", "a b"),
    ],
)
def test_a_strings_format_is_enforced_outside_json(name, valid, invalid):
    constraint = constrain("glm", tool("f", closed(a=STRING | {"format": name})))
    assert accepts(constraint, ("f", {"a": valid}))
    assert not accepts(constraint, ("f", {"a": invalid}))


@every_syntax
def test_a_string_matches_all_of_its_patterns(call_format):
    # This is how zod writes `z.string().startsWith("a.b").endsWith("/z")`.
    string = STRING | {"allOf": [{"pattern": r"^a\.b"}, {"pattern": r"\/z$"}]}
    constraint = constrain(call_format, tool("f", closed(v=string)), requires_tool_call=True)
    values = ("a.b-/z", "a.b-", "-/z", 7)
    assert [v for v in values if accepts(constraint, ("f", {"v": v}))] == ["a.b-/z"]


@every_syntax
@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [(r"^\S+$", "aé", "a\x1d"), ("^a|b$", "ax", "xa"), ("^.$", "x", "\r"), (r"^\p{Lu}$", "A", "a")],
)
def test_a_pattern_means_the_same_in_every_syntax(call_format, pattern, valid, invalid):
    constraint = constrain(call_format, tool("f", closed(v=STRING | {"pattern": pattern})))
    assert [v for v in (valid, invalid) if accepts(constraint, ("f", {"v": v}))] == [valid]


@every_syntax
def test_only_a_strict_tool_is_refused_for_a_keyword(call_format):
    schema = closed(a=STRING | {"pattern": "^(?!x).*$"}, b={"type": "array", "uniqueItems": True})
    assert accepts(constrain(call_format, tool("f", schema)), ("f", {"a": "y", "b": []}))
    with pytest.raises(ApiError, match=r"tools\[1\].*strict"):
        get_grammars().compile(constrain(call_format, tool("g"), tool("f", schema, strict=True)))


@every_syntax
def test_the_arguments_may_be_a_union(call_format):
    cases = [closed(kind={"const": "a"}, x=INTEGER), closed(kind={"const": "b"}, y=STRING)]
    constraint = constrain(call_format, tool("f", {"anyOf": cases}))
    assert accepts(constraint, ("f", {"kind": "a", "x": 1}), ("f", {"kind": "b", "y": "z"}))
    assert not accepts(constraint, ("f", {"kind": "a", "y": "z"}))


def test_a_boolean_in_tags_may_be_spelled_as_the_template_prints_it():
    text = "<tool_call>\n<function=f>\n<parameter=a>\nTrue\n</parameter>\n</function>\n</tool_call>"
    constraint = constrain("qwen3_xml", tool("f", closed(a={"type": "boolean"})))
    assert get_grammars().accepts(constraint, text)


@pytest.mark.parametrize("name", REASONING)
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("content", [{"schema": INTEGER}, {"text": TextConstraint(regex=r"\d+")}])
def test_the_model_finishes_reasoning_before_constrained_content(name, is_open, content):
    each = REASONING[name]
    constraint = OutputConstraint(**content, reasoning_format=each, starts_in_reasoning=is_open)
    header = each.separator + each.content_starts[0] if each.content_starts else "\n\n"
    thought = f"{each.start * (not is_open)}It is 4."
    assert get_grammars().accepts(constraint, f"{thought}{each.end}{header}4")
    assert not get_grammars().accepts(constraint, f"{thought}{each.end}{header}four")
    assert not get_grammars().accepts(constraint, thought)


@pytest.mark.parametrize("is_required", [False, True])
def test_a_call_that_ends_open_reasoning_follows_its_schema(is_required):
    options = {"reasoning_format": REASONING["think"], "starts_in_reasoning": True}
    constraint = constrain(
        "qwen3_xml", tool("read", READ), requires_tool_call=is_required, **options
    )
    for thought in ("I need <tool_call> tags.\n", "Hm.\n</think>\n\n"):
        assert accepts(constraint, ("read", {"path": "a"}), before=thought)
        assert not accepts(constraint, ("read", {"limit": 1}), before=thought)


def test_a_qwen_call_without_its_start_marker_follows_its_schema():
    constraint = constrain("qwen3_xml", tool("read", READ))
    text = (
        "Let me see.\n<function=read>\n<parameter=%s>\n1\n</parameter>\n</function>\n</tool_call>"
    )
    assert get_grammars().accepts(constraint, text % "path")
    assert not get_grammars().accepts(constraint, text % "limit")
    assert get_grammars().accepts(constraint, "It is written <function=NAME>.")


def test_harmony_may_think_and_announce_a_call():
    before = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    before += "<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant"
    constraint = constrain("harmony", tool("read", READ))
    assert accepts(constraint, ("read", {"path": "a"}), before=before)
    assert not accepts(constraint, ("read", {}), before=before)
    assert get_grammars().accepts(constraint, before + "<|channel|>final<|message|>Done.")
