"""KServe's HTTP routes, in front of a scripted engine."""

import json

import pytest
from starlette.testclient import TestClient

from berth.protocol.sse import parse_events
from tests.support.scripted_gateway import (
    json_reply,
    make_gateway,
    make_model,
    make_replica,
    stream_reply,
)

MODEL = "/v2/models/org/m"


def connect(*replies):
    return TestClient(make_gateway(make_model(make_replica(*replies), name="org/m")).app)


def choice(index, text, *logprobs):
    return {"index": index, "text": text, "logprobs": {"token_logprobs": logprobs}}


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", MODEL, 200),
        ("GET", f"{MODEL}/versions/1/config", 200),
        ("GET", f"{MODEL}/versions/1/ready", 200),
        ("GET", f"{MODEL}/stats", 200),
        ("GET", "/v2/models/stats", 200),
        ("GET", "/v2/models/stats/versions/1", 200),
        ("GET", f"{MODEL}/versions/2", 404),
        ("GET", "/v2/models/other/config", 404),
        ("GET", "/v2/nothing", 404),
        ("GET", f"{MODEL}/infer", 405),
        ("POST", f"{MODEL}/config", 405),
        ("POST", MODEL, 405),
    ],
)
def test_paths_take_a_name_with_slashes_and_a_version(method, path, status):
    response = connect().request(method, path)
    assert response.status_code == status
    assert status == 200 or isinstance(response.json()["error"], str)


def test_each_choice_has_its_text_and_its_summed_logprobs():
    client = connect(json_reply({"choices": [choice(1, "b", -1, -2), choice(0, "", -0.5)]}))
    body = {"text_input": "a", "beam_width": 2, "num_return_sequences": 2}
    content = client.post(f"{MODEL}/generate", json=body).json()
    assert (content["text_output"], content["cum_log_probs"]) == (["", "b"], [-0.5, -3])


def test_a_stream_has_an_event_for_each_chunk_and_ends_in_the_engines_error():
    chunks = [{"choices": [{"index": 0, "text": text}]} for text in ("a", "")]
    client = connect(stream_reply(*chunks, {"error": {"message": "Failed."}}))
    response = client.post(f"{MODEL}/generate_stream", json={"text_input": "a", "id": "7"})
    *outputs, last = map(json.loads, parse_events(response.content))
    assert [(output["text_output"], output["id"]) for output in outputs] == [("a", "7"), ("", "7")]
    assert last == {"error": "Failed."}


def test_statistics_count_successes_and_failures():
    client = connect(json_reply({"choices": []}), json_reply({"error": {"message": "No."}}, 400))
    responses = [client.post(f"{MODEL}/generate", json={"text_input": "a"}) for _ in range(2)]
    assert [response.status_code for response in responses] == [200, 400]
    (report,) = client.get(f"{MODEL}/stats").json()["model_stats"]
    assert [report["inference_stats"][key]["count"] for key in ("success", "fail")] == [1, 1]
