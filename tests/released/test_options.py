"""The options take effect from Python, from BERTH_* variables and from files."""

import contextlib
import json
import socket

import pytest

import berth
from berth.errors import InputError
from tests.released.harness import assert_contains, index_settings, load_data, request

DEFAULT_LIMITS = {
    "max_body_bytes": 32 * 2**20,
    "max_upload_bytes": 4 * 2**30,
    "max_tensor_bytes": 512 * 2**20,
    "max_json_depth": 100,
    "max_messages": 10_000,
    "max_prompts": 2048,
    "max_stop_strings": 64,
}
# The values in files/deployment.yaml.
STORED_LIMITS = {
    "max_body_bytes": 2**20,
    "max_upload_bytes": 2_000_000,
    "max_tensor_bytes": 3 * 2**20,
    "max_json_depth": 10,
    "max_messages": 3,
    "max_prompts": 4,
    "max_stop_strings": 2,
    "max_json_values": 1024,
    "max_request_tokens": 4096,
}


@pytest.mark.parametrize("source", ["variable", "keyword"])
@pytest.mark.parametrize("case", load_data("model_options"), ids=lambda case: case["option"])
def test_model_option_reaches_the_plan(case, source, files, monkeypatch):
    option, keywords = case["option"], dict(case.get("with", {}))
    if source == "variable":
        origin = f"BERTH_{option.upper()}"
        monkeypatch.setenv(origin, case["given"])
    else:
        origin = f"--{option.replace('_', '-')}"
        keywords[option] = case["given"]

    plan = berth.plan(
        files / case.get("model", "llama"), hardware=files / "hardware.json", **keywords
    )

    (model,) = plan.to_json()["models"]
    setting = index_settings(model)[case.get("setting", option)]
    assert setting == (case.get("shown", case["given"]), origin)
    assert_contains(model, case.get("plan", {}))
    assert case.get("command", "") in " ".join(model["replicas"][0]["command"])


@pytest.mark.parametrize(("variable", "value"), load_data("invalid_variables").items())
def test_invalid_variable_is_refused_by_name(variable, value, files, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=variable):
        berth.plan(files / "llama", hardware="H100")


def test_keyword_beats_variable_which_beats_recipe(files, monkeypatch):
    def plan_context(**options):
        plan = berth.plan(files / "recipe.yaml", hardware="2xH100", **options)
        return plan.to_json()["models"][0]["context"]

    assert plan_context() == 32768
    monkeypatch.setenv("BERTH_CONTEXT", "8k")
    assert plan_context() == 8192
    assert plan_context(context=1024) == 1024


def declare_body(url, path, size_bytes, content_type):
    """Announce a body without sending it, and return the status of the server's first response."""
    host, port = url.removeprefix("http://").split(":")
    head = (
        f"POST {path} HTTP/1.1\r\nHost: {host}\r\nContent-Type: {content_type}\r\n"
        f"Content-Length: {size_bytes}\r\nExpect: 100-continue\r\n\r\n"
    )
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.sendall(head.encode())
        return int(connection.recv(4096).split()[1])


def assert_limits_apply(url, limits):
    for option, path, content_type in [
        ("max_body_bytes", "/v1/completions", "application/json"),
        ("max_upload_bytes", "/v1/audio/transcriptions", "multipart/form-data; boundary=x"),
        ("max_tensor_bytes", "/v2/models/m/infer", "application/json"),
    ]:
        assert declare_body(url, path, limits[option], content_type) == 100, option
        assert declare_body(url, path, limits[option] + 1, content_type) == 413, option

    message, depth = {"role": "user", "content": "a"}, limits["max_json_depth"]
    bodies = {
        "max_json_depth": {"prompt": "a", "metadata": json.loads("[" * depth + "]" * depth)},
        "max_messages": {"messages": [message] * (limits["max_messages"] + 1)},
        "max_prompts": {"prompt": ["a"] * (limits["max_prompts"] + 1)},
        "max_stop_strings": {"prompt": "a", "stop": ["a"] * (limits["max_stop_strings"] + 1)},
        "max_json_values": {"prompt": [1] * 1024},
        "max_request_tokens": {"prompt": "a", "n": 16, "max_tokens": 257},
    }
    for option in bodies.keys() & limits.keys():
        path = "/v1/chat/completions" if "messages" in bodies[option] else "/v1/completions"
        status, body = request(url + path, {"model": "m", **bodies[option]})
        assert status in (400, 413), option
        assert f"--{option.replace('_', '-')}" in body["error"]["message"]


@contextlib.contextmanager
def serve_without_loading(model, **options):
    with berth.serve(model, name="m", port=0, device="cpu", on_demand=True, **options) as server:
        yield server.url


def test_default_limits_apply(smollm):
    with serve_without_loading(smollm) as url:
        assert url.startswith("http://127.0.0.1:")
        assert_limits_apply(url, DEFAULT_LIMITS)
        status, body = request(f"{url}/v1/models", headers={"Host": "models.example"})
        assert (status, body["error"]["code"]) == (403, "host_not_allowed")


def test_limits_from_variables_apply(smollm, monkeypatch):
    for option, value in (STORED_LIMITS | {"allow_host": "models.example"}).items():
        monkeypatch.setenv(f"BERTH_{option.upper()}", str(value))
    with serve_without_loading(smollm) as url:
        assert_limits_apply(url, STORED_LIMITS)
        assert request(f"{url}/v1/models", headers={"Host": "models.example"})[0] == 200


def test_server_settings_of_the_stored_deployment_apply(smollm, files):
    settings = (files / "deployment.yaml").read_text().partition("\nmodels:")[0]
    path = files / "deployment-of-smollm.yaml"
    path.write_text(f"{settings}\nmodels: [{json.dumps(smollm)}]\n")
    with serve_without_loading(path, trust_files=True) as url:
        assert_limits_apply(url, STORED_LIMITS)
        headers = {"Host": "models.example", "Origin": "https://app.example"}
        status, health = request(f"{url}/v1/health", headers=headers)
        assert (status, health["max_models"]["llm"]) == (200, 8)
