"""Detection of tool-call formats, parsing of calls, and adapting a conversation to a template."""

import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.requests import ChatRequest
from berth.protocol.tool_calls.formats import (
    HERMES,
    LLAMA3_JSON,
    MISTRAL_ARGS,
    MISTRAL_JSON,
    SPECIAL_TOKENS,
)

HERMES_TEMPLATE = 'system tools <tool_call>{\\"arguments\\": ...}'
TOOL = {"type": "function", "function": {"name": "f", "description": "Finds things."}}
USER = {"role": "user", "content": "Hello"}
FIRST, SECOND = '{"a": [1]}', '{"a": "}\\"]"}'
TWO_CALLS = {
    HERMES: f'<tool_call>\n{{"name": "f", "arguments": {FIRST}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "f", "arguments": {SECOND}}}\n</tool_call>',
    LLAMA3_JSON: f'<|python_tag|>{{"name": "f", "parameters": {FIRST}}}; '
    f'{{"name": "f", "parameters": {SECOND}}}',
    MISTRAL_JSON: f'[TOOL_CALLS] [{{"name": "f", "arguments": {FIRST}}}, '
    f'{{"name": "f", "arguments": {SECOND}}}]',
    MISTRAL_ARGS: f"[TOOL_CALLS]f[ARGS]{FIRST}[TOOL_CALLS]f[ARGS]{SECOND}",
}


def merge_deltas(deltas):
    """Return the reasoning, the content, and each call's arguments."""
    arguments = []
    for call in (call["function"] for delta in deltas for call in delta.get("tool_calls", ())):
        if "name" in call:
            arguments.append("")
        arguments[-1] += call["arguments"]
    texts = ("".join(d.get(key) or "" for d in deltas) for key in ("reasoning_content", "content"))
    return (*texts, arguments)


def assistant_calls(*arguments):
    calls = [{"id": "call_1", "function": {"name": "f", "arguments": text}} for text in arguments]
    return {"role": "assistant", "tool_calls": calls}


@pytest.mark.parametrize(
    ("source", "call_format", "supports_tools"),
    [
        (HERMES_TEMPLATE, HERMES, True),
        ("tools ipython", LLAMA3_JSON, True),
        ("tools [TOOL_CALLS]", MISTRAL_JSON, True),
        ("tools [TOOL_CALLS] [ARGS]", MISTRAL_ARGS, True),
        ("tools <tool_call><function=", None, True),
        ("{{ messages }}", None, False),
    ],
)
def test_a_templates_format_is_detected(source, call_format, supports_tools):
    info = ChatTemplateInfo.from_source(source)
    assert (info.tool_call_format, info.supports_tools) == (call_format, supports_tools)


@pytest.mark.parametrize("call_format", TWO_CALLS, ids=lambda call_format: call_format.name)
def test_each_format_parses_text_followed_by_two_calls(call_format):
    parser = call_format.parser_factory(["f"])()
    message = parser.parse_message("Let me see." + TWO_CALLS[call_format])
    assert merge_deltas([message]) == ("", "Let me see.", [FIRST, SECOND])
    assert (parser.finish_reason("stop"), parser.finish_reason("length")) == (
        "tool_calls",
        "length",
    )


def test_a_call_whose_arguments_are_not_an_object_stays_text():
    text = '<tool_call>{"name": "f", "arguments": null}</tool_call>'
    assert HERMES.parser_factory(["f"])().parse_message(text)["content"] == text


def test_reasoning_that_the_prompt_opened_is_split_from_the_content():
    parser = HERMES.parser_factory([], split_reasoning=True, starts_in_reasoning=True)()
    assert merge_deltas([parser.parse_message("\nHm.\n</think>\n\nYes.")]) == ("Hm.", "Yes.", [])


PIECES = [*SPECIAL_TOKENS, *' \n<a{}"\\', '{"name": "f", "arguments": ', "{}"]


@given(st.lists(st.sampled_from(PIECES), max_size=30), st.booleans(), st.integers())
def test_deltas_add_up_to_the_whole_message_wherever_the_text_is_cut(pieces, split, seed):
    make_parser, text = HERMES.parser_factory(["f"], split_reasoning=split), "".join(pieces)
    cuts = [0, *sorted(random.Random(seed).choices(range(len(text) + 1), k=6))]
    parser = make_parser()
    deltas = [parser.parse_delta(text[start:end], last=False) for start, end in pairwise(cuts)]
    deltas.append(parser.parse_delta(text[cuts[-1] :], last=True))
    _, content, calls = whole = merge_deltas([make_parser().parse_message(text)])
    assert merge_deltas(deltas) == whole
    assert split or calls or content == text


def test_a_template_with_tools_gets_arguments_as_objects():
    info = ChatTemplateInfo.from_source(HERMES_TEMPLATE)
    (message,), tools = info.prepare([assistant_calls(FIRST)], [TOOL])
    assert (message["tool_calls"][0]["function"]["arguments"], tools) == ({"a": [1]}, [TOOL])


def test_llamas_template_gets_one_call_in_each_message():
    messages, _ = ChatTemplateInfo.from_source("tools ipython").prepare(
        [assistant_calls(FIRST, SECOND)], []
    )
    assert [len(message["tool_calls"]) for message in messages] == [1, 1]


def test_mistrals_template_gets_matching_ids_of_nine_characters():
    result = {"role": "tool", "tool_call_id": "call_1", "content": ""}
    info = ChatTemplateInfo.from_source("[TOOL_CALLS]")
    (call, result), _ = info.prepare([assistant_calls(FIRST), result], [])
    assert call["tool_calls"][0]["id"] == result["tool_call_id"]
    assert len(result["tool_call_id"]) == 9


@pytest.mark.parametrize(("source", "role"), [("system", "system"), ("developer", "developer")])
def test_a_developer_message_becomes_system_unless_the_template_knows_it(source, role):
    messages = [{"role": "developer", "content": ""}]
    assert ChatTemplateInfo.from_source(source).prepare(messages, [])[0][0]["role"] == role


def test_the_fallback_keeps_roles_alternating_for_a_template_with_no_system_role():
    messages = [USER, assistant_calls('{"city": "\\ud83d"}'), {"role": "tool", "content": "sun"}]
    messages.append({"role": "user", "content": "And now?"})
    info = ChatTemplateInfo.from_source("System role not supported")
    plain, tools = info.prepare(messages, [TOOL])
    assert ([message["role"] for message in plain], tools) == (["user", "assistant", "user"], [])
    assert "Finds things." in plain[0]["content"]
    assert plain[1]["content"].encode()  # a lone surrogate would raise here
    assert plain[2]["content"].endswith("</tool_response>\nAnd now?")


@pytest.mark.parametrize(
    ("fields", "is_needed"),
    [({}, False), ({"tools": [TOOL]}, True), ({"messages": [assistant_calls(FIRST)]}, True)],
)
def test_the_fallback_is_needed_only_where_a_template_would_drop_something(fields, is_needed):
    request = ChatRequest(**{"messages": [USER]} | fields)
    assert ChatTemplateInfo.from_source("{{ messages }}").needs_tool_fallback(request) == is_needed
    assert not ChatTemplateInfo.from_source(HERMES_TEMPLATE).needs_tool_fallback(request)
