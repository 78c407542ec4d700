"""The routes, options and headers that version 0.2 added for other servers' clients."""

import json
import urllib.request

import pytest

from tests.released.harness import request, run_json

CHAT = {"model": "smol", "messages": [{"role": "user", "content": "Hello"}]}
TEXT = {"model": "smol", "prompt": "Hello"}
SHORT = {"stream": False, "options": {"num_predict": 2}}


@pytest.mark.parametrize(
    ("path", "body", "keys"),
    [
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 2}, "id status output usage"),
        ("/v1/responses/input_tokens", {"input": "Hello"}, "input_tokens"),
        ("/v1/messages", CHAT | {"max_tokens": 2}, "id content stop_reason usage"),
        ("/v1/messages/count_tokens", CHAT, "input_tokens"),
        ("/api/chat", CHAT | SHORT, "message done done_reason eval_count eval_duration"),
        ("/api/generate", TEXT | SHORT, "response done context prompt_eval_count"),
        ("/api/show", {"model": "smol"}, "capabilities details model_info template"),
        ("/api/tags", None, "models"),
        ("/api/ps", None, "models"),
        ("/api/version", None, "version"),
        ("/completion", TEXT | {"n_predict": 2}, "content stop stop_type tokens_predicted timings"),
        ("/tokenize", TEXT, "tokens count max_model_len"),
        ("/detokenize", {"tokens": [1]}, "prompt content"),
        ("/apply-template", CHAT, "prompt"),
    ],
)
def test_route_answers_with_its_keys(live_server, path, body, keys):
    status, reply = request(live_server.url + path, body, key=live_server.key)
    assert status == 200 and reply.keys() >= set(keys.split())


@pytest.mark.parametrize(
    "path", ["/infill", "/v1/fim/completions", "/api/embed", "/api/embeddings"]
)
def test_route_exists_and_refuses_a_malformed_body(live_server, path):
    assert request(live_server.url + path, b"{", key=live_server.key)[0] == 400


def test_an_unknown_field_is_named_in_a_header(live_server):
    body = json.dumps(TEXT | {"max_tokens": 1, "novelty": 1}).encode()
    call = urllib.request.Request(f"{live_server.url}/v1/completions", body)
    call.add_header("x-api-key", live_server.key)
    with urllib.request.urlopen(call) as response:
        assert response.headers["Berth-Ignored"] == "novelty"


def test_files_take_the_new_keys():
    assert "strict_requests" in run_json("schema", "deployment")["properties"]
    recipe = run_json("schema", "recipe")["properties"]
    assert "truncate_embeddings" in recipe
    assert "escape_special_tokens" in recipe
    assert "continue_final_message" in recipe["sampling"]["properties"]


def test_a_plan_says_what_a_model_can_do_in_a_chat(smollm):
    (model,) = run_json("plan", smollm, "--hardware", "1xH100", "--json")["models"]
    keys = "tool_format reasoning_format opens_reasoning images template_images"
    assert model["chat"].keys() >= set(keys.split())
