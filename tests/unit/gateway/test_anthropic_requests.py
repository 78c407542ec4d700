"""What a request of Anthropic's Messages API becomes, and how a bad one is refused."""

import json

import pytest
from starlette.testclient import TestClient

from berth.config.settings import ServerConfig
from berth.protocol.errors import ApiError, ContextLengthError
from tests.support.scripted_gateway import json_reply, make_gateway, make_model, make_replica

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "Read", "description": "Read a file", "input_schema": SCHEMA}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
CALL = {"type": "tool_use", "id": "t1", "name": "Read", "input": {"path": "é.py"}}
CHAT_CALL = {
    "id": "t1",
    "type": "function",
    "function": {"name": "Read", "arguments": '{"path": "é.py"}'},
}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
REPLY = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}], "count": 7}


def text(value):
    return {"type": "text", "text": value}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "t1", "content": content, **fields}


def message(role, *content, **fields):
    is_text = len(content) == 1 and isinstance(content[0], str)
    return {"role": role, "content": content[0] if is_text else list(content), **fields}


def connect(reply=None, **settings):
    replica = make_replica(reply or json_reply(REPLY))
    gateway = make_gateway(make_model(replica), config=ServerConfig(**settings))
    return TestClient(gateway.app), replica.client.requests


def post(client, *messages, path="/v1/messages?beta=true", headers=None, **fields):
    body = {"model": "m", "max_tokens": 9, "messages": messages or [message("user", "Hi")]}
    return client.post(path, json=body | fields, headers=headers)


def convert(*messages, **fields):
    """Return the chat request that reaches the engine, and the ignored fields."""
    client, requests = connect()
    response = post(client, *messages, **fields)
    assert response.status_code == 200, response.text
    ignored = set(response.headers.get("Berth-Ignored", "").split(", ")) - {""}
    return requests[0], ignored


def convert_messages(*messages, **fields):
    return convert(*messages, **fields)[0].model_dump()["messages"]


def read_error(response):
    body = response.json()
    assert (set(body), body["type"], set(body["error"])) == (
        {"type", "error"},
        "error",
        {"type", "message"},
    )
    return response.status_code, body["error"]["type"], body["error"]["message"]


BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=a1b2c;"


@pytest.mark.parametrize(
    "system",
    [
        "One.\nTwo.",
        f"{BILLING}\nOne.\nTwo.",
        [text(BILLING), text("One.") | {"cache_control": {"type": "ephemeral"}}, text("Two.")],
    ],
)
def test_the_system_prompt_loses_only_its_billing_header(system):
    request, ignored = convert(system=system, metadata={"user_id": "u"})
    assert (request.messages[0].model_dump(), ignored) == (message("system", "One.\nTwo."), set())


def test_messages_of_one_role_make_one_turn_and_a_system_message_stays_in_place():
    sent = [("user", "a"), ("user", "b"), ("system", "c"), ("assistant", "d"), ("user", "e")]
    expected = [("user", "a\nb"), *sent[2:]]
    assert convert_messages(*(message(*m) for m in sent)) == [message(*m) for m in expected]


def test_a_system_message_can_end_at_the_next_user_message_and_set_the_effort():
    options = {"clear_at": "next_user_message", "output_config": {"effort": "low"}}
    first, second = (message("system", name, **options) for name in ("old", "new"))
    history = [message("user", "a"), first, message("assistant", "b"), message("user", "c"), second]
    request, _ = convert(*history, output_config={"effort": "max"})
    assert [m.content for m in request.messages] == ["a", "b", "c", "new"]
    assert request.reasoning_effort == "low"


def test_a_tool_loop_keeps_its_reasoning_and_puts_results_right_after_calls():
    thinking = {"type": "thinking", "thinking": "Hmm.", "signature": "from another server"}
    redacted = {"type": "redacted_thinking", "data": "xyz"}
    request, ignored = convert(
        message("user", "Read it"),
        message("assistant", thinking, redacted, text("I "), text("will."), CALL),
        message("user", text("Be quick."), result([text("x"), text("y")])),
    )
    assert request.model_dump()["messages"][1:] == [
        message("assistant", "I will.", reasoning_content="Hmm.", tool_calls=[CHAT_CALL]),
        message("tool", "x\ny", tool_call_id="t1"),
        message("user", "Be quick."),
    ]
    assert ignored == {"messages[].content[].redacted_thinking"}


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (result(None), ""),
        (result("No such file", is_error=True), "Error: No such file"),
        (result("No such file", status="failed"), "Error: No such file"),
        (result("<tool_use_error>No", is_error=True), "<tool_use_error>No"),
    ],
)
def test_a_tool_results_text_says_whether_it_failed(block, expected):
    history = [message("user", "Go"), message("assistant", CALL), message("user", block)]
    assert convert_messages(*history)[2:] == [message("tool", expected, tool_call_id="t1")]


def test_an_image_in_a_tool_result_follows_it_in_a_user_message():
    blocks = result([text("A chart"), IMAGE])
    history = [message("user", "Go"), message("assistant", CALL), message("user", blocks)]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    assert convert_messages(*history)[2:] == [
        message("tool", "A chart", tool_call_id="t1"),
        message("user", image),
    ]


def test_documents_and_search_results_become_text():
    plain = {"type": "text", "media_type": "text/plain", "data": "Body"}
    request, ignored = convert(
        message(
            "user",
            {"type": "document", "source": plain, "title": "T", "citations": {"enabled": True}},
            {"type": "document", "source": {"type": "content", "content": [text("Part")]}},
            {"type": "search_result", "source": "wiki", "title": "S", "content": [text("Hit")]},
        )
    )
    assert request.messages[0].content == "T\nBody\nPart\nS\nwiki\nHit"
    assert ignored == {"messages[].content[].citations"}


def test_a_server_tool_in_the_history_becomes_a_call_and_its_result():
    hits = [{"type": "web_search_result", "title": "T", "encrypted_content": "xyz"}]
    found = {"type": "web_search_tool_result", "tool_use_id": "t1", "content": hits}
    turn = message("assistant", CALL | {"type": "server_tool_use"}, found, text("Found."))
    assert convert_messages(message("user", "Go"), turn, message("user", "More"))[1:4] == [
        message("assistant", "", tool_calls=[CHAT_CALL]),
        message("tool", '[{"type": "web_search_result", "title": "T"}]', tool_call_id="t1"),
        message("assistant", "Found."),
    ]


def test_a_compaction_block_replaces_the_messages_before_it():
    turn = message("assistant", {"type": "compaction", "content": "Summary"}, text("Next"))
    history = [message("user", "Old"), turn, message("user", "New")]
    contents = [m["content"] for m in convert_messages(*history, system="Rules")]
    assert contents == ["Rules", "Summary", "Next", "New"]


@pytest.mark.parametrize(("prefill", "is_continued"), [("The answer is", True), ("", False)])
def test_a_final_assistant_message_is_continued_unless_it_is_empty(prefill, is_continued):
    request, _ = convert(message("user", "Why?"), message("assistant", prefill))
    assert (request.continue_final_message, len(request.messages)) == (
        is_continued,
        1 + is_continued,
    )


@pytest.mark.parametrize(
    ("choice", "expected", "is_parallel"),
    [
        (None, "auto", True),
        ({"type": "none"}, "none", True),
        ({"type": "any", "disable_parallel_tool_use": True}, "required", False),
        (
            {"type": "tool", "name": "Read"},
            {"type": "function", "function": {"name": "Read"}},
            True,
        ),
    ],
)
def test_custom_tools_are_offered_and_server_tools_are_reported(choice, expected, is_parallel):
    request, ignored = convert(tools=[WEB_SEARCH, READ], tool_choice=choice)
    function = {"name": "Read", "description": "Read a file", "parameters": SCHEMA}
    assert request.tools == [{"type": "function", "function": function}]
    assert (request.tool_choice, request.parallel_tool_calls) == (expected, is_parallel)
    assert ignored == {"tools[].web_search_20250305"}


def change(kind, **tool):
    return [message("system", {"type": f"tool_{kind}", "tool": {"type": "tool_reference"} | tool})]


FOUND = [{"type": "tool_reference", "tool_name": "Later"}]


@pytest.mark.parametrize(
    ("history", "other_tools", "names"),
    [
        ([], [], "Read"),
        ([message("assistant", CALL), message("user", result(FOUND))], [], "Read Later"),
        ([], [{"type": "tool_search_tool_bm25_20251119", "name": "search"}], "Later Read"),
        (change("addition", name="Later"), [], "Read Later"),
        (change("addition", definition=READ | {"name": "New"}), [], "Read New"),
        (change("removal", name="Read"), [], ""),
    ],
)
def test_the_conversation_decides_which_tools_are_offered(history, other_tools, names):
    tools = [READ | {"name": "Later", "defer_loading": True}, READ, *other_tools]
    request, _ = convert(message("user", "Go"), *history, tools=tools)
    assert [tool["function"]["name"] for tool in request.tools] == names.split()


@pytest.mark.parametrize(
    ("thinking", "expected"),
    [(None, None), ({"type": "adaptive"}, True), ({"type": "disabled"}, False)],
)
def test_thinking_switches_the_models_reasoning(thinking, expected):
    assert convert(thinking=thinking)[0].enable_thinking is expected


def test_a_thinking_budget_that_the_engine_lacks_is_reported():
    request, ignored = convert(thinking={"type": "enabled", "budget_tokens": 1024})
    assert (request.enable_thinking, ignored) == (True, {"thinking.budget_tokens"})


FORMAT = {"type": "json_schema", "schema": SCHEMA}


@pytest.mark.parametrize(
    "fields", [{"output_config": {"format": FORMAT}}, {"output_format": FORMAT}]
)
def test_an_output_format_becomes_a_response_format(fields):
    assert convert(**fields)[0].response_format["json_schema"]["schema"] == SCHEMA


def test_chats_sampling_fields_are_honored_and_the_rest_are_reported():
    honored = {"num_beams": 3, "length_penalty": 0.5, "seed": 7, "top_k": 5}
    others = {"n": 2, "stop": ["y"], "context_management": {"edits": []}}
    request, ignored = convert(**honored, **others, repeat_penalty=1.5, stop_sequences=["x"])
    assert request.model_dump(include=set(honored)) == honored
    assert (request.repetition_penalty, request.stop, request.n) == (1.5, ["x"], 1)
    assert ignored == set(others)


def test_count_tokens_tokenizes_the_request_that_would_be_generated():
    fields = {"system": "Rules", "tools": [READ, WEB_SEARCH], "thinking": {"type": "disabled"}}
    client, requests = connect()
    response = post(client, path="/v1/messages/count_tokens?beta=true", **fields)
    assert response.json() == {"input_tokens": 7}
    assert response.headers["Berth-Ignored"] == "tools[].web_search_20250305"
    counted, generated = requests[0].chat, convert(**fields)[0]
    for name in ("messages", "tools", "enable_thinking", "continue_final_message"):
        assert getattr(counted, name) == getattr(generated, name)


def user_block(block):
    return {"messages": [message("user", block)]}


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [message("assistant", "")]}, "messages"),
        ({"messages": [message("tool", "x")]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [message("user", "Go"), message("assistant", CALL)]}, "messages"),
        (user_block(CALL), "messages[0].content"),
        (user_block({"type": "video"}), "messages[0].content[0]"),
        (user_block({"type": ["text"]}), "messages[0].content[0]"),
        (user_block({"type": "text"}), "messages[0].content[0].text"),
        (user_block(IMAGE | {"source": {"type": "url"}}), "messages[0].content[0].source.type"),
        (user_block(IMAGE | {"type": "document"}), "messages[0].content[0].source.type"),
        ({"system": [IMAGE]}, "system[0].type"),
        ({"max_tokens": "9"}, "max_tokens"),
        ({"stop_sequences": ["x"] * 65}, "stop_sequences"),
        ({"tools": [READ, READ]}, "tools"),
        ({"tools": [WEB_SEARCH, READ | {"name": 'a"b'}]}, "tools[1].name"),
        (
            {"tools": [READ | {"input_schema": {"type": "array"}, "strict": True}]},
            "tools[0].input_schema",
        ),
        ({"tools": [READ], "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"tools": [WEB_SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [READ], "tool_choice": {"type": "tool", "name": "Write"}}, "tool_choice"),
        ({"output_config": {"effort": "Very high"}}, "output_config.effort"),
        ({"output_format": FORMAT | {"schema": {"$ref": "a.json"}}}, "output_format.schema"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
    ],
)
def test_a_bad_request_is_refused_by_the_clients_name_for_the_field(fields, field):
    status, kind, problem = read_error(post(connect()[0], **fields))
    assert (status, kind, problem.partition(": ")[0]) == (400, "invalid_request_error", field)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "secret"}, 200),
        ({"Authorization": "Bearer secret"}, 200),
        ({"x-api-key": "secret", "Authorization": "Bearer other"}, 200),
        ({"x-api-key": "other", "Authorization": "Bearer secret"}, 200),
        ({"x-api-key": "other"}, 401),
    ],
)
def test_the_key_may_be_in_either_header(headers, status):
    assert post(connect(api_key=("secret",))[0], headers=headers).status_code == status


@pytest.mark.parametrize("path", ["/messages", "/v1/v1/messages", "/api/v1/messages"])
def test_a_base_url_works_with_or_without_v1(path):
    assert post(connect()[0], path=path).json()["type"] == "message"


@pytest.mark.parametrize(
    ("settings", "fields", "expected"),
    [
        ({"api_key": ("secret",)}, {}, (401, "authentication_error")),
        ({}, {"headers": {"Origin": "https://example.com"}}, (403, "permission_error")),
        ({}, {"model": "other"}, (404, "not_found_error")),
        ({}, {"path": "/v1/messages/batches"}, (404, "not_found_error")),
        ({"max_body_bytes": 1024}, {"system": "x" * 1024}, (413, "request_too_large")),
        ({"strict_requests": True}, {"tools": [WEB_SEARCH]}, (400, "invalid_request_error")),
        ({"reply": ApiError("Busy.", status=429)}, {}, (429, "rate_limit_error")),
        ({"reply": ApiError("Failed.", status=502)}, {}, (502, "api_error")),
        ({"reply": ApiError("Loading.", status=503)}, {}, (503, "overloaded_error")),
    ],
)
def test_each_status_has_anthropics_error_type(settings, fields, expected):
    assert read_error(post(connect(**settings)[0], **fields))[:2] == expected


@pytest.mark.parametrize(
    ("num_tokens", "words"), [(600, "600 tokens > 512"), (512, "512 tokens > 511")]
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_full_context_is_reported_in_anthropics_words(num_tokens, words, stream):
    error = json.loads(ContextLengthError("messages", num_tokens, 512).to_json())
    response = post(connect(json_reply(error, 400))[0], stream=stream)
    expected = (400, "invalid_request_error", f"prompt is too long: {words} maximum")
    assert read_error(response) == expected
