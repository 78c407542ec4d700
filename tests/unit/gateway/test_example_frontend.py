"""A front end with its own key header, error shape and framing works beside the built-in ones."""

import json

import pytest
from starlette.testclient import TestClient

from berth.config.settings import ServerConfig
from berth.gateway.frontends import FRONTENDS
from berth.protocol.errors import ApiError
from tests.support.example_frontend import ExampleFrontend
from tests.support.scripted_gateway import (
    chat_chunk,
    json_reply,
    make_gateway,
    make_model,
    make_replica,
    stream_reply,
)

KEY = {"X-Api-Key": "secret"}
QUESTION = {"question": "Why?"}
USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}


def connect(*replies):
    gateway = make_gateway(
        make_model(make_replica(*replies)),
        config=ServerConfig(api_key=("secret",), max_body_bytes=1024),
        frontend_types=(*FRONTENDS, ExampleFrontend),
    )
    return TestClient(gateway.app)


def read_lines(response):
    assert response.headers["content-type"].startswith("application/x-ndjson")
    return [json.loads(line) for line in response.text.splitlines()]


def test_the_answer_is_streamed_as_ndjson_and_counted_in_the_metrics():
    chunks = [chat_chunk(role="assistant"), chat_chunk(content="Be"), chat_chunk(content="cause")]
    client = connect(stream_reply(*chunks, chat_chunk("stop"), USAGE))
    lines = read_lines(client.post("/example/ask", json=QUESTION, headers=KEY))
    assert lines == [{"text": "Be"}, {"text": "cause"}, {"done": "stop"}, {"tokens": 2}]
    metrics = client.get("/metrics", headers={"Authorization": "Bearer secret"}).text
    assert 'berth_requests_total{model="m",status="200"} 1.0' in metrics
    assert 'berth_tokens_total{kind="completion",model="m"} 2.0' in metrics


def test_an_api_reads_only_its_own_key_header():
    client = connect()
    response = client.post("/example/ask", headers={"Authorization": "Bearer secret"})
    assert response.json()["status"] == 401 and "X-Api-Key" in response.json()["problem"]


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/example/ask", {}, 400),
        ("POST", "/example/ask", QUESTION | {"model": "other"}, 404),
        ("POST", "/example/ask", {"question": "?" * 2000}, 413),
        ("GET", "/example/ask", None, 405),
        ("GET", "/example/nothing", None, 404),
    ],
)
def test_every_refusal_has_the_apis_error_shape(method, path, body, status):
    response = connect().request(method, path, json=body, headers=KEY)
    assert response.status_code == response.json()["status"] == status


def test_an_engines_refusal_keeps_its_status():
    client = connect(json_reply({"error": {"message": "Too long."}}, 400))
    response = client.post("/example/ask", json=QUESTION, headers=KEY)
    assert (response.status_code, response.json()) == (400, {"problem": "Too long.", "status": 400})


def test_an_error_in_mid_stream_is_the_last_line():
    client = connect(stream_reply(chat_chunk(content="Be"), ApiError("Lost.", status=502)))
    lines = read_lines(client.post("/example/ask", json=QUESTION, headers=KEY))
    assert lines == [{"text": "Be"}, {"problem": "Lost.", "status": 502}]


def test_the_api_appears_in_the_openapi_document():
    document = connect().get("/openapi.json", headers={"Authorization": "Bearer secret"}).json()
    operation = document["paths"]["/example/ask"]["post"]
    assert operation["summary"] == "Answer a question."
    assert list(operation["responses"]["200"]["content"]) == ["application/x-ndjson"]
    assert "Problem" in json.dumps(operation["responses"]["default"])
    assert document["components"]["securitySchemes"]["X-Api-Key"]["type"] == "apiKey"
