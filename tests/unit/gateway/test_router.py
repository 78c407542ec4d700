"""Routing, retries and accounting, through the OpenAI front end."""

import pytest
from starlette.testclient import TestClient

from berth.config.settings import ServerConfig
from berth.controller.engine_client import EngineUnavailable
from berth.protocol.errors import ApiError
from berth.protocol.reply import Reply
from berth.protocol.sse import DONE_EVENT, encode_event
from tests.support.scripted_gateway import (
    chat_chunk,
    json_reply,
    make_gateway,
    make_model,
    make_replica,
    stream_reply,
)

OK = json_reply({"choices": []})
SERVER_ERROR = json_reply({"error": {"message": "Failed."}}, 500)


def complete(gateway, headers=None, **fields):
    client = TestClient(gateway.app, headers=headers)
    return client.post("/v1/completions", json={"prompt": "a", **fields})


def get_error(response):
    return response.status_code, response.json()["error"]["code"]


def test_replies_pass_through_byte_for_byte():
    whole, event = b'{"odd" :  1.50}', b': comment\n\ndata: {"odd" :  1.50}\n\n'
    gateway = make_gateway(make_model(make_replica(Reply(whole), stream_reply(event))))
    assert complete(gateway).content == whole
    assert complete(gateway, stream=True).content == event + DONE_EVENT


def test_an_error_in_mid_stream_is_the_last_event():
    error = ApiError("Lost.", status=502)
    gateway = make_gateway(make_model(make_replica(stream_reply(b"data: {}\n\n", error))))
    assert complete(gateway).content == b"data: {}\n\n" + encode_event(error.to_json())


@pytest.mark.parametrize("failure", [EngineUnavailable(), SERVER_ERROR])
def test_a_failed_request_is_retried_on_another_replica(failure):
    model = make_model(make_replica(failure), make_replica(OK))
    assert complete(make_gateway(model)).status_code == 200
    assert [(entry.served, entry.num_requests) for entry in model.pool.replicas] == [(0, 0), (1, 0)]


def test_a_request_is_retried_only_once():
    replicas = [make_replica(EngineUnavailable()) for _ in range(3)]
    assert complete(make_gateway(make_model(*replicas))).status_code == 502
    assert sum(len(replica.client.requests) for replica in replicas) == 2


def test_an_engines_refusal_is_not_retried():
    model = make_model(make_replica(json_reply({"error": {}}, 400)), make_replica(OK))
    assert complete(make_gateway(model)).status_code == 400


def test_a_request_with_no_model_goes_to_the_first_that_has_its_task():
    text = make_replica(OK)
    complete(make_gateway(make_model(name="whisper", task="speech"), make_model(text)))
    assert text.client.requests[0].model == "m"


def test_an_unknown_model_or_a_wrong_task_is_refused():
    gateway = make_gateway(make_model(name="whisper", task="speech"))
    assert get_error(complete(gateway, model="other")) == (404, "model_not_found")
    assert get_error(complete(gateway, model="whisper")) == (400, "unsupported_task")


@pytest.mark.parametrize(("is_capable", "status"), [(True, 200), (False, 400)])
def test_a_text_model_embeds_only_if_its_engine_can(is_capable, status):
    gateway = make_gateway(make_model(make_replica(OK), embeds_with_text_models=is_capable))
    assert TestClient(gateway.app).post("/embeddings", json={"input": "a"}).status_code == status


def test_a_request_over_the_limits_loads_no_model():
    gateway = make_gateway(make_model(), config=ServerConfig(max_request_tokens=64))
    assert get_error(complete(gateway, n=8)) == (400, "limit_exceeded")
    assert gateway.router.manager.calls == []


def test_a_starting_or_draining_server_refuses_requests():
    assert get_error(complete(make_gateway())) == (503, "not_ready")
    gateway = make_gateway(make_model())
    gateway.router.draining = True
    assert get_error(complete(gateway)) == (503, "draining")


def test_each_api_key_has_its_own_cache_salt():
    replica = make_replica(OK, OK)
    gateway = make_gateway(make_model(replica), config=ServerConfig(api_key=("a", "b")))
    for key in "ab":
        complete(gateway, {"Authorization": f"Bearer {key}"})
    assert len({request.cache_salt for request in replica.client.requests}) == 2


@pytest.mark.parametrize(
    ("last_chunks", "prompt_tokens", "completion_tokens"),
    [([], 0, 3), ([{"usage": {"prompt_tokens": 7, "completion_tokens": 2}}], 7, 2)],
    ids=["estimated", "reported"],
)
def test_streamed_tokens_are_counted(last_chunks, prompt_tokens, completion_tokens):
    chunks = [chat_chunk(content='"usage": {"prompt_tokens": 99}')] * 3
    gateway = make_gateway(make_model(make_replica(stream_reply(*chunks, *last_chunks))))
    complete(gateway, stream=True)
    assert gateway.router.idle.is_set()
    assert gateway.router.metrics.get_totals("m") == {
        "requests": 1,
        "errors": 0,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "cached_tokens": 0,
    }


@pytest.mark.parametrize(
    ("asked", "found"),
    [("a:latest", "a"), ("b", "b:latest"), ("whisper-1", "ears"), ("", "a")],
)
def test_the_names_that_other_servers_clients_use_find_a_model(asked, found):
    models = [make_model(name="a"), make_model(name="b:latest")]
    router = make_gateway(*models, make_model(name="ears", task="speech")).router
    assert router.find_model(asked)[1] == found


def test_a_model_that_is_named_whisper_1_keeps_its_name():
    models = [make_model(name=name, task="speech") for name in ("ears", "whisper-1")]
    assert make_gateway(*models).router.find_model("whisper-1")[1] == "whisper-1"
    with pytest.raises(ApiError, match="not served"):
        make_gateway(make_model()).router.find_model("whisper-1")
