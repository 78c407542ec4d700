"""Parsing reasoning and tool calls out of a model's text, in every format."""

import json
import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.protocol.markup import split_parts
from berth.protocol.output_parser import OutputSyntax
from berth.protocol.reasoning import REASONING_FORMATS
from berth.protocol.tool_calls.formats import TOOL_CALL_FORMATS
from tests.support.replies import merge_deltas, parse_everywhere, parse_pieces
from tests.support.tools import tool

FORMATS = {each.name: each for each in TOOL_CALL_FORMATS}
REASONING = {each.name: each for each in REASONING_FORMATS}
PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "list": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "array"], "items": {"type": "string"}},
    "ref": {"$ref": "#/$defs/count"},
    "any": {},
}
TOOLS = [tool("f", {"properties": PROPERTIES, "$defs": {"count": {"type": "number"}}}), tool("f.g")]
every_format = pytest.mark.parametrize("call_format", FORMATS)


def make_syntax(call_format="hermes", reasoning="think", **options):
    options = {"tools": TOOLS, "split_reasoning": True, **options}
    formats = {"tool_call_format": FORMATS[call_format], "reasoning_format": REASONING[reasoning]}
    return OutputSyntax(**formats, **options)


@every_format
def test_text_and_parallel_calls_are_read_back_wherever_the_stream_is_cut(call_format):
    first = {"s": " é\"}\\'\n<b>\n", "n": -7, "list": [1.5, None, {"k": [True, "]"]}]}
    calls = [("f", first), ("f.g", {}), ("f", {"s": "7"})]
    text = "<think>\nHm.\n</think>\n\nLet me see.\n" + FORMATS[call_format].write_calls(calls)
    assert parse_everywhere(make_syntax(call_format), text) == ("Hm.", "Let me see.", calls)


@every_format
def test_a_call_of_an_unknown_function_stays_text(call_format):
    text = FORMATS[call_format].write_calls([("other", {"s": "x"})])
    assert parse_everywhere(make_syntax(call_format), text) == ("", text, [])


@every_format
def test_a_long_string_is_streamed_and_a_call_that_is_cut_off_is_not_complete(call_format):
    text = FORMATS[call_format].write_calls([("f", {"maybe": "word " * 9 + "END"})])
    parser = make_syntax(call_format).make_parser()
    delta = parser.parse_delta(text.partition(" END")[0], last=False)
    assert delta["tool_calls"][0]["function"]["arguments"] == '{"maybe": "' + "word " * 8 + "word"
    parser.parse_delta("", last=True)
    assert (parser.finish_reason("stop"), parser.finish_reason("length")) == ("stop", "length")


@every_format
def test_no_part_of_a_call_that_is_cut_off_in_its_arguments_becomes_content(call_format):
    syntax, arguments = (
        make_syntax(call_format),
        {"n": 1234, "list": [True, {"key": 5.5}], "s": "x"},
    )
    text = FORMATS[call_format].write_calls([("f", arguments)])
    written = FORMATS[call_format].arguments.write(arguments).lstrip()
    start = text.index(written)
    for end in range(start + 1, start + len(written)):
        _, content, calls, _ = parse_pieces(syntax, [text[:end]])
        assert (content, len(calls)) == ("", 1), text[:end]


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content"),
    [
        ("harmony", "<|channel|>", "", ""),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>", "Hm.", ""),
        ("harmony", "<|channel|>commentary to=functions.f <|constrain|>", "", ""),
        ("harmony", "<|channel|>final<|message|>Go to", "", "Go to"),
        ("harmony", "<|channel|>final<|message|>1 <", "", "1 <"),
        ("gemma4", "<|channel>", "", ""),
        ("kimi_k3", "<|open|>think<|sep|>Hm.<|close|>think", "Hm.", ""),
    ],
)
def test_a_header_that_is_cut_off_leaks_no_control_token(name, text, reasoning, content):
    assert parse_everywhere(make_syntax(name, name), text) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *[("s", text, text) for text in ("007", "true", '{"a": 1}', "", "\n  indented\n", "None")],
        *[("n", "12", 12), ("n", " 12 ", 12), ("n", "twelve", "twelve"), ("ref", "1e3", 1000)],
        *[("b", "true", True), ("b", "False", False), ("list", "['a', None,]", ["a", None])],
        ("list", '["</parameter>"]', ["</parameter>"]),
        *[("maybe", "null", None), ("maybe", "None", None), ("maybe", "12", "12")],
        *[("either", '["a"]', ["a"]), ("either", "[0-9]", "[0-9]"), ("either", "[1]", "[1]")],
        *[("any", "{}", {}), ("any", "1 2", "1 2"), ("any", '"a"', '"a"'), ("new", "3", 3)],
    ],
)
def test_a_value_in_tags_gets_its_type_from_the_schema(key, text, value):
    call = f"<tool_call>\n<function=f>\n<parameter={key}>\n{text}\n</parameter>\n</function>"
    assert parse_everywhere(make_syntax("qwen3_xml"), call)[2] == [("f", {key: value})]


@pytest.mark.parametrize(
    ("call_format", "text", "arguments"),
    [
        ("llama3_json", '{"type": "function", "name": "f", "parameters": {"n": 1}}', {"n": 1}),
        ("llama3_json", '<|python_tag|>{"name":"f",\n"arguments":{"n": 1}}', {"n": 1}),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}', {"n": 1}),
        ("mistral_json", '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a1b2c3d4e"}]', {}),
        ("harmony", " to=functions.f<|channel|>commentary json<|message|>{}", {}),
        (
            "glm",
            "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
            {"n": 1},
        ),
        ("qwen3_xml", "<function=f><parameter=s>x</parameter></function></tool_call>", {"s": "x"}),
        (
            "gemma4",
            '<|tool_call>call:f{n:<|"|>3<|"|>,s:4,any:{a b:None}}',
            {"n": 3, "s": "4", "any": {"a b": None}},
        ),
        (
            "lfm2",
            r"""<|tool_call_start|>[f(s='it\'s \x41\u00e9\d', any="\"")]""",
            {"s": "it's Aé\\d", "any": '"'},
        ),
    ],
)
def test_other_spellings_of_a_call_are_read(call_format, text, arguments):
    syntax = make_syntax(call_format, allows_bare_calls=True)
    assert parse_everywhere(syntax, text) == ("", "", [("f", arguments)])


def test_json_arguments_are_passed_on_as_written():
    arguments = r'{"s":"caf\u00e9 \/"}'
    text = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
    assert parse_pieces(make_syntax(), text)[2] == [["f", arguments]]


def test_a_call_whose_arguments_are_not_an_object_stays_text():
    text = '<tool_call>{"name": "f", "arguments": null}</tool_call>'
    assert parse_everywhere(make_syntax(), text) == ("", text, [])


@pytest.mark.parametrize("name", REASONING)
@pytest.mark.parametrize("is_open", [False, True])
def test_reasoning_is_split_from_the_answer(name, is_open):
    each = REASONING[name]
    header = each.separator + "".join(each.content_starts[:1])
    text = f"{each.start * (not is_open)}Hm.\n{each.end}{header}Yes."
    syntax = make_syntax(reasoning=name, tools=(), starts_in_reasoning=is_open)
    assert parse_everywhere(syntax, text) == ("Hm.", "Yes.", [])
    syntax = make_syntax(reasoning=name, starts_in_reasoning=is_open, split_reasoning=False)
    expected = ("", text, []) if each.stays_in_content else ("Hm.", "Yes.", [])
    assert parse_everywhere(syntax, text) == expected


def test_harmony_may_have_a_preamble_before_its_call():
    messages = [
        "<|channel|>analysis<|message|>Hm.",
        "<|channel|>commentary<|message|>I will look.",
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}',
    ]
    text, syntax = "<|end|><|start|>assistant".join(messages), make_syntax("harmony", "harmony")
    assert parse_everywhere(syntax, text) == ("Hm.", "I will look.", [("f", {"n": 1})])


@pytest.mark.parametrize(("call_format", "is_call"), [("hermes", False), ("qwen3_xml", True)])
def test_a_call_ends_open_reasoning_only_in_the_families_that_do_that(call_format, is_call):
    thought, call = "Use <tool_call> now.", FORMATS[call_format].write_calls([("f", {})])
    parsed = parse_everywhere(make_syntax(call_format, starts_in_reasoning=True), thought + call)
    assert parsed == ((thought, "", [("f", {})]) if is_call else (thought + call, "", []))


def test_an_answer_may_quote_the_think_tag():
    assert parse_everywhere(make_syntax(), "Write <think>.") == ("", "Write <think>.", [])


@given(st.sampled_from(list(FORMATS)), st.sampled_from(list(REASONING)), st.integers())
def test_any_text_gives_the_same_message_however_it_is_cut(call_format, reasoning, seed):
    generator = random.Random(seed)
    call = FORMATS[call_format].write_calls([("f", {"s": "x", "either": ["y"], "any": {"k": 1}})])
    parts = split_parts(" ".join(REASONING[reasoning].markup))
    pieces = [*parts, *split_parts(call), *" \n\\'", " " * 70]
    pieces += [call[: generator.randrange(len(call))] for _ in range(20)] + [call] * 3
    text = "".join(generator.choices(pieces, k=generator.randrange(12)))
    options = {key: generator.random() < 0.5 for key in ("split_reasoning", "allows_bare_calls")}
    syntax = make_syntax(call_format, reasoning, **options)
    cuts = [0, *sorted(generator.choices(range(len(text) + 1), k=6)), len(text)]
    _, content, calls = whole = merge_deltas([syntax.make_parser().parse_message(text)])
    assert parse_pieces(syntax, [text[start:end] for start, end in pairwise(cuts)])[:3] == whole
    *streamed, finish_reason = parse_pieces(syntax, text)
    assert tuple(streamed) == whole
    assert syntax.splits_reasoning or calls or content == text
    if finish_reason == "tool_calls" and FORMATS[call_format].arguments.markup:
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
