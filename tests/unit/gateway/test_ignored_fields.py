"""A field that has no effect is named in a header and the log, or refused by a strict server."""

import logging

import pytest
from starlette.testclient import TestClient

from berth.config.settings import ServerConfig
from berth.gateway.ignored_fields import IgnoredFieldReporter
from berth.protocol.errors import FieldError
from tests.support.scripted_gateway import (
    chat_chunk,
    json_reply,
    make_gateway,
    make_model,
    make_replica,
    stream_reply,
)

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
COMPLETION = {"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}]}


def connect(*replies, task="text", **options):
    replica = make_replica(*replies)
    gateway = make_gateway(make_model(replica, task=task), config=ServerConfig(**options))
    return TestClient(gateway.app), replica.client


@pytest.mark.parametrize(
    ("path", "body", "reply"),
    [
        ("/v1/chat/completions", CHAT, json_reply({})),
        ("/v1/chat/completions", CHAT | {"stream": True}, stream_reply(chat_chunk(content="a"))),
        ("/v1/completions", {"prompt": "a"}, json_reply({})),
        ("/v1/embeddings", {"input": "a"}, json_reply({})),
        ("/completion", {"prompt": "a"}, json_reply(COMPLETION)),
        ("/infill", {"input_prefix": "a", "input_suffix": ""}, json_reply(COMPLETION)),
        ("/v1/fim/completions", {"prompt": "a"}, json_reply(COMPLETION)),
        ("/tokenize", {"prompt": "a"}, json_reply({"tokens": []})),
        ("/tokenize", CHAT, json_reply({"tokens": []})),
        ("/detokenize", {"tokens": []}, json_reply({"prompt": ""})),
        ("/v2/models/m/generate", {"text_input": "a"}, json_reply(COMPLETION)),
    ],
)
def test_every_route_reports_an_unknown_field_and_keeps_it_from_the_engine(path, body, reply):
    task = "embedding" if "input" in body else "text"
    body = body | {"lora_path": "/etc/passwd"}
    client, engine = connect(reply, task=task)
    response = client.post(path, json=body)
    assert (response.status_code, response.headers["berth-ignored"]) == (200, "lora_path")
    assert "passwd" not in str(engine.bodies)

    client, engine = connect(task=task, strict_requests=True)
    response = client.post(path, json=body)
    assert response.status_code == 400 and "lora_path" in response.text and not engine.bodies


def test_a_request_with_only_known_fields_has_no_header():
    client, _ = connect(json_reply({}), strict_requests=True)
    fields = {"user": "a", "store": False, "repeat_penalty": 1.1, "unknown": None}
    response = client.post("/v1/chat/completions", json=CHAT | fields)
    assert response.status_code == 200 and "berth-ignored" not in response.headers


def test_a_nested_field_is_not_taken_for_a_misspelling():
    with pytest.raises(FieldError, match=r"Leave it out\.$"):
        IgnoredFieldReporter(is_strict=True).report(["reasoning.effort"])


def test_a_strict_server_suggests_the_field_that_was_meant():
    client, _ = connect(strict_requests=True)
    error = client.post("/v1/chat/completions", json=CHAT | {"num_beam": 2}).json()["error"]
    assert (error["param"], error["code"]) == ("num_beam", "unknown_parameter")
    assert "num_beams" in error["message"]


def test_each_name_is_logged_once(caplog):
    client, _ = connect(json_reply({}), json_reply({}))
    with caplog.at_level(logging.INFO, "berth"):
        for fields in ({"first": 1}, {"first": 1, "second": 1}):
            response = client.post("/v1/chat/completions", json=CHAT | fields)
    assert response.headers["berth-ignored"] == "first, second"
    assert (caplog.text.count("'first'"), caplog.text.count("'second'")) == (1, 1)


def test_a_name_stays_text_and_the_header_stays_short(caplog):
    client, _ = connect(json_reply({}))
    fields = {"a\r\nSet-Cookie: é, \x1b": 1} | {f"{n}" * 200: 1 for n in range(300)}
    with caplog.at_level(logging.INFO, "berth"):
        header = client.post("/v1/chat/completions", json=CHAT | fields).headers["berth-ignored"]
    assert header.startswith("a%0D%0ASet-Cookie:%20%C3%A9%2C%20%1B, 000")
    assert len(header) < 2100 and header.endswith(", ...")
    assert "\x1b" not in "".join(caplog.messages)


def test_a_field_without_which_the_answer_would_be_wrong_is_refused():
    client, _ = connect(json_reply({}))
    response = client.post("/v1/chat/completions", json=CHAT | {"logit_bias": {"the": -5}})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "logit_bias")
    assert client.post("/v1/chat/completions", json=CHAT | {"bad_words": []}).status_code == 200


def test_legacy_functions_get_a_function_call():
    call = {"index": 0, "id": "1", "function": {"name": "f", "arguments": "{}"}}
    whole = {"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}
    client, engine = connect(json_reply(whole))
    client.post("/v1/chat/completions", json=CHAT | {"functions": [{"name": "f"}]})
    assert engine.bodies[0]["tools"] == [{"type": "function", "function": {"name": "f"}}]
    assert engine.translated[0].rewrite(whole)["choices"] == [
        {"message": {"function_call": call["function"]}, "finish_reason": "function_call"}
    ]
