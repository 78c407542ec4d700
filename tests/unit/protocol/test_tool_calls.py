"""Detection of tool-call formats, and adapting a conversation to a template."""

import pytest

from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.requests import ChatRequest
from berth.protocol.tool_calls.formats import (
    HERMES,
    LLAMA3_JSON,
    MISTRAL,
    MISTRAL_JSON,
)

HERMES_TEMPLATE = 'system tools <tool_call>{\\"arguments\\": ...}'
TOOL = {"type": "function", "function": {"name": "f", "description": "Finds things."}}
USER = {"role": "user", "content": "Hello"}
FIRST, SECOND = '{"a": [1]}', '{"a": "}\\"]"}'


def assistant_calls(*arguments):
    calls = [{"id": "call_1", "function": {"name": "f", "arguments": text}} for text in arguments]
    return {"role": "assistant", "tool_calls": calls}


@pytest.mark.parametrize(
    ("source", "call_format", "supports_tools"),
    [
        (HERMES_TEMPLATE, HERMES, True),
        ("tools ipython", LLAMA3_JSON, True),
        ("tools [TOOL_CALLS]", MISTRAL_JSON, True),
        ("tools [TOOL_CALLS] [ARGS]", MISTRAL, True),
        ("tools <tool_call><function=", None, True),
        ("{{ messages }}", None, False),
    ],
)
def test_a_templates_format_is_detected(source, call_format, supports_tools):
    info = ChatTemplateInfo.from_source(source)
    assert (info.tool_call_format, info.supports_tools) == (call_format, supports_tools)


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
