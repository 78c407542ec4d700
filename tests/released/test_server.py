"""The routes, errors, metrics and status of a server with a real model."""

import json

import grpc
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.released.harness import (
    assert_contains,
    assert_has_released_keys,
    load_data,
    request,
    run_berth,
    run_json,
)

ROUTES = load_data("routes")
REQUEST_FIELDS = load_data("request_fields")
COMPLETION = {"model": "smol", "prompt": "Hello", "max_tokens": 2}
# Version 0.1 refused unknown fields, which later versions do only if they are told to.
SERVER_VARIABLES = {"BERTH_STRICT_REQUESTS": "1"}


@pytest.fixture
def call(live_server):
    def call(path, body=None, key=live_server.key, **options):
        return request(live_server.url + path, body, key=key, **options)

    return call


def test_variables_configure_the_server(live_server, call, weight_cache):
    assert live_server.url == f"http://127.0.0.1:{live_server.port}"
    assert call("/v1/models", key="second-key")[0] == 200
    assert call("/v1/models", headers={"Origin": "https://app.example"})[0] == 200
    assert call("/v1/health")[1]["max_models"]["llm"] == 3
    (model,) = call("/status")[1]["models"]
    assert model["context"] == 512
    assert psutil.Process(model["replicas"][0]["pid"]).environ()["GREETING"] == "hello there"
    assert any(weight_cache.iterdir())


@pytest.mark.parametrize("path", ROUTES["without_key"])
def test_health_route_needs_no_key(path, call):
    assert call(path, key=None)[0] == 200


@pytest.mark.parametrize("path", ROUTES["get"])
def test_get_route_answers(path, call):
    assert call(path)[0] == 200


@pytest.mark.parametrize("path", ROUTES["post"])
def test_post_route_exists_and_refuses_a_malformed_body(path, call):
    assert call(path, b"{")[0] == 400


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_generation_accepts_every_released_field(route, call):
    status, body = call(f"/v1/{route}", REQUEST_FIELDS["both"] | REQUEST_FIELDS[route])
    assert status == 200, body
    assert_has_released_keys(f"/v1/{route}", body)


def test_beam_search_returns_scores(call):
    choices = call("/v1/completions", COMPLETION | {"num_beams": 2, "n": 2})[1]["choices"]
    assert choices[0]["score"] >= choices[1]["score"]


def test_kserve_routes_generate_and_list(call):
    body = call("/v2/models/smol/generate", {"text_input": "Hello", "max_tokens": 2})[1]
    assert body["text_output"]
    assert "smol" in [entry["name"] for entry in call("/v2/repository/index", {})[1]]


@pytest.mark.parametrize("method", ROUTES["grpc"])
def test_grpc_method_is_implemented(method, live_server):
    with grpc.insecure_channel(f"127.0.0.1:{live_server.grpc_port}") as channel:
        invoke = channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
        metadata = [("authorization", f"Bearer {live_server.key}")]
        response = invoke.future(b"", metadata=metadata, timeout=60)
        assert response.code().name in ("OK", "NOT_FOUND", "INVALID_ARGUMENT")


@pytest.mark.parametrize("path", ["/health", "/status", "/v1/health", "/v1/models"])
def test_json_route_has_the_released_keys(path, call):
    assert_has_released_keys(path, call(path)[1])


@pytest.mark.parametrize(
    ("fields", "options", "status", "expected"),
    [
        ({}, {"key": "wrong"}, 401, {"code": "invalid_api_key"}),
        ({"model": "absent"}, {}, 404, {"code": "model_not_found"}),
        ({"prompt": [1] * 600}, {}, 400, {"code": "context_length_exceeded"}),
        ({"no_such_field": 1}, {}, 400, {"type": "invalid_request_error"}),
        ({"temperature": -1}, {}, 400, {"param": "temperature"}),
    ],
)
def test_error_keeps_its_status_and_code(fields, options, status, expected, call):
    actual_status, body = call("/v1/completions", COMPLETION | fields, **options)
    assert actual_status == status
    assert {"message", "type", "param", "code"} <= body["error"].keys()
    assert_contains(body["error"], expected)


def test_kserve_error_is_a_string(call):
    status, body = call("/v2/models/absent")
    assert status == 404 and isinstance(body["error"], str)


def test_metrics_keep_their_names_types_and_labels(call):
    options = {"include_usage": True, "include_obfuscation": False, "continuous_usage_stats": False}
    stream = call("/v1/completions", COMPLETION | {"stream": True, "stream_options": options})[1]
    *events, last = [line.removeprefix("data: ") for line in stream.splitlines() if line]
    assert last == "[DONE]" and json.loads(events[-1])["usage"]["prompt_tokens"] == 1

    released, types, labels = load_data("metrics"), {}, {}
    for family in text_string_to_metric_families(call("/metrics")[1]):
        for sample in family.samples:
            types[sample.name] = family.type
            labels.setdefault(sample.name, []).append(sample.labels)
    for name, expected in released["samples"].items():
        assert types[name] == expected["type"]
        assert set(expected["labels"]) <= labels[name][0].keys()
    assert set(released["token_kinds"]) <= {each["kind"] for each in labels["berth_tokens_total"]}
    for name in ("berth_request_seconds_bucket", "berth_first_event_seconds_bucket"):
        assert set(released["buckets"]) <= {float(each["le"]) for each in labels[name]}


def test_status_command_finds_the_server_through_variables(live_server):
    env = {"BERTH_PORT": str(live_server.port), "BERTH_API_KEY": live_server.key}
    assert_has_released_keys("/status", run_json("status", "--json", env=env))


def test_unload_and_load_commands_change_the_model(live_server, call):
    status, body = call("/v1/load", {"model_name": "smol", "ctx_size": 256})
    assert (status, body["error"]["code"]) == (403, "admin_key_required")

    address = ["--url", live_server.url, "--admin-key", "admin-key"]
    assert run_berth("unload", "smol", *address).returncode == 0
    assert call("/status")[1]["models"][0]["state"] == "unloaded"
    assert run_berth("load", "smol", "--context", 512, *address).returncode == 0
    assert call("/status")[1]["models"][0]["state"] == "loaded"

    body = call("/v1/load", {"model": "smol"})[1]
    assert_contains(body, {"status": "success", "model_name": "smol"})
    assert body["message"]
