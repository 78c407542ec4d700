"""Adapting a conversation's tools, calls and results to a template."""

import json

import pytest

from berth.protocol.requests import ChatRequest
from tests.support.conversations import STRICT_TEMPLATES, inspect

TOOL = {"type": "function", "function": {"name": "f", "description": "Finds things."}}
USER = {"role": "user", "content": "Hello"}
FIRST, SECOND = '{"a": [1]}', '{"a": "}\\"]"}'


def assistant_calls(*arguments):
    calls = [{"id": "call_1", "function": {"name": "f", "arguments": text}} for text in arguments]
    return {"role": "assistant", "tool_calls": calls}


def test_a_template_with_tools_gets_arguments_as_objects():
    info = inspect(STRICT_TEMPLATES["lenient"])
    (message,), tools = info.prepare([assistant_calls(FIRST)], [TOOL])
    assert (message["tool_calls"][0]["function"]["arguments"], tools) == ({"a": [1]}, [TOOL])


def test_a_template_that_prints_arguments_gets_them_as_json():
    info = inspect(STRICT_TEMPLATES["lenient"].replace("arguments | tojson", "arguments"))
    (message,), _ = info.prepare([assistant_calls(FIRST)], [TOOL])
    assert message["tool_calls"][0]["function"]["arguments"] == FIRST


def test_a_template_that_renders_one_call_gets_one_in_each_message():
    info = inspect(STRICT_TEMPLATES["drops what it does not expect"])
    messages, _ = info.prepare([USER, assistant_calls(FIRST, SECOND)], [TOOL])
    calls = [message["tool_calls"] for message in messages[1:]]
    assert [call["function"]["arguments"] for (call,) in calls] == [
        *map(json.loads, (FIRST, SECOND))
    ]


def test_mistrals_template_gets_matching_ids_of_nine_characters():
    result = {"role": "tool", "tool_call_id": "call_1", "content": ""}
    info = inspect(STRICT_TEMPLATES["alternating around calls"])
    (_, call, result), _ = info.prepare([USER, assistant_calls(FIRST), result], [])
    assert call["tool_calls"][0]["id"] == result["tool_call_id"]
    assert len(result["tool_call_id"]) == 9


@pytest.mark.parametrize(
    ("header", "role"),
    [
        ("m.role", "system"),
        ("m.role | title ~ ' (not a developer)' * 0", "system"),
        ("'Rules' if m.role == 'developer' else m.role", "developer"),
    ],
)
def test_a_developer_message_becomes_system_unless_the_template_knows_it(header, role):
    info = inspect("{% for m in messages %}{{ " + header + " }}: {{ m.content }};{% endfor %}")
    assert info.prepare([{"role": "developer", "content": ""}, USER], [])[0][0]["role"] == role


def test_the_fallback_keeps_roles_alternating_for_a_template_with_no_system_role():
    messages = [USER, assistant_calls('{"city": "\\ud83d"}'), {"role": "tool", "content": "sun"}]
    messages.append({"role": "user", "content": "And now?"})
    info = inspect(STRICT_TEMPLATES["alternating, without system or tools"])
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
    without_tools = inspect(STRICT_TEMPLATES["alternating, without system or tools"])
    assert without_tools.needs_tool_fallback(request) == is_needed
    assert not inspect(STRICT_TEMPLATES["lenient"]).needs_tool_fallback(request)
