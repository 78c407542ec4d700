"""Who may use a real server, and what a request can make it reach."""

import http.client
import json
import socket

import psutil
import pytest

from berth.gateway.openapi import build_openapi_document
from tests.support.fake_engine import FakeEngine
from tests.support.scripted_gateway import make_gateway
from tests.support.servers import bearer, engine_url, fetch, run_berth, run_server
from tests.support.shapes import write_dense_gguf

KEYS = ("first-sesame", "second-sesame")
ADMIN_KEY = "admin-sesame"
PUBLIC_PATHS = {"/health", "/live", "/v2/health/live", "/v2/health/ready"}
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
ALLOWED_ORIGIN = "https://app.example"


def send(server, method, path, headers=None, body=None):
    """Send a request without normalizing its path."""
    connection = http.client.HTTPConnection(*server.address)
    connection.request(method, path, body, headers or {})
    with connection.getresponse() as response:
        return response.status, response.headers, response.read()


@pytest.fixture(scope="module")
def keyed_server(random_checkpoint):
    keys = ["--api-key", KEYS[0], f"--api-key={KEYS[1]}", "--admin-key", ADMIN_KEY]
    with run_server(random_checkpoint("llama"), "--name", "m", *keys, key=KEYS[0]) as server:
        yield server


@pytest.fixture
def server_and_engine(tmp_path):
    """A server, and a fake engine behind it that records every request."""
    engine = FakeEngine(tmp_path / "engine", "llama-server")
    model = write_dense_gguf(tmp_path / "m.gguf", 0.01, layers=2, context=2048)
    with run_server(model, "--name", "m", "--engine-path", engine.program) as server:
        yield server, engine


def test_every_route_but_health_needs_the_key(keyed_server):
    routed = {route.path.partition("{")[0] for route in make_gateway().app.routes}
    documented = {path.replace("{name}", "m") for path in build_openapi_document()["paths"]}
    paths = routed | documented | {"/api/v1/models", "/api/v0/load", "/nothing"}
    paths |= {path.removeprefix("/v1") for path in paths}
    paths |= {"/health/../status", "/health/%2e%2e/status", "//status", "/status?/health"}
    for path in paths - PUBLIC_PATHS:
        assert {send(keyed_server, method, path)[0] for method in METHODS} == {401}, path
    assert {send(keyed_server, "GET", path)[0] for path in PUBLIC_PATHS} == {200}
    assert send(keyed_server, "GET", "/status", {"Host": "localhost/health?"})[0] == 401


def test_only_an_exact_key_is_accepted(keyed_server):
    near = [KEYS[0][:-1], KEYS[0] + "x", KEYS[0].upper(), "", "é", " ".join(KEYS)]
    for headers in [*map(bearer, near), {"Authorization": f"Basic {KEYS[0]}"}]:
        assert send(keyed_server, "GET", "/v1/models", headers)[0] == 401
    assert fetch(f"{keyed_server.url}/v1/completions", b" " * 2**24)[0] == 401
    for key in (*KEYS, ADMIN_KEY):
        assert send(keyed_server, "GET", "/v1/models", bearer(key))[0] == 200


def test_keys_appear_in_no_log_response_or_child_process(keyed_server, folder):
    send(keyed_server, "GET", "/v1/models", bearer("wrong-sesame"))
    shown = [keyed_server.log, *(str(p.environ()) for p in keyed_server.descendants())]
    shown += [
        str(p.cmdline())
        for p in (psutil.Process(keyed_server.process.pid), *keyed_server.descendants())
    ]
    for path in ("/", "/status", "/metrics", "/v1/health", "/v1/models", "/v2/models/m/config"):
        shown.append(send(keyed_server, "GET", path, bearer(KEYS[0]))[2].decode())
    for more in ([], ["--json"]):
        plan = run_berth("plan", folder, *more, env={"BERTH_API_KEY": KEYS[0]})
        shown.append(plan.stdout + plan.stderr)
    refused = run_berth("serve", folder, "--api-key", "sesame\u00e9")
    assert refused.returncode == 2
    engine_key = psutil.Process(keyed_server.replicas()[0]["pid"]).environ()["BERTH_ENGINE_KEY"]
    assert not any("sesame" in text for text in [*shown, refused.stderr])
    assert engine_key not in keyed_server.log + json.dumps(keyed_server.status())


def test_an_engine_refuses_a_clients_key(keyed_server):
    url = engine_url(keyed_server.replicas()[0]["pid"])
    assert fetch(f"{url}/v1/models", headers=bearer(KEYS[0]))[0] == 401


def test_keys_do_not_share_the_prefix_cache(keyed_server):
    def cached_tokens(key, **more):
        body = {"prompt": "A private matter. " * 10, "max_tokens": 1, **more}
        usage = fetch(f"{keyed_server.url}/v1/completions", body, bearer(key))[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens(KEYS[0]) == 0 < cached_tokens(KEYS[0])
    assert cached_tokens(KEYS[1], cache_salt="berth-key-0:") == 0
    assert cached_tokens(KEYS[1]) == 0 < cached_tokens(KEYS[1])


@pytest.mark.parametrize("host", ["0.0.0.0", "0"])
def test_a_public_host_is_refused_without_a_key_or_allow_anonymous(folder, host):
    result = run_berth("serve", folder, "--host", host, "--port", 0)
    assert result.returncode == 2 and "--allow-anonymous" in result.stderr


@pytest.mark.parametrize(("more", "status"), [("--allow-anonymous", 200), ("--api-key=k", 401)])
def test_a_public_host_is_served_with_a_key_or_allow_anonymous(folder, more, status):
    with run_server(folder, "--host", "0.0.0.0", more) as server:
        assert fetch(f"{server.url}/v1/models")[0] == status


def test_an_untrusted_file_cannot_allow_anonymous_access(folder, tmp_path):
    path = tmp_path / "deployment.json"
    path.write_text(json.dumps({"allow_anonymous": True, "models": [{"source": str(folder)}]}))
    result = run_berth("serve", path, "--host", "0.0.0.0", "--port", 0)
    assert result.returncode == 2 and "--trust-files" in result.stderr


@pytest.mark.parametrize("method", METHODS)
def test_foreign_hosts_and_origins_are_refused(server, method):
    own = server.url.removeprefix("http://")
    foreign = [{"Host": "rebound.example"}, {"Host": "localhost.example"}, {"Origin": "null"}]
    for headers in [*foreign, {"Origin": ALLOWED_ORIGIN}, {"Origin": f"http://{own}.example"}]:
        preflight = headers | {"Access-Control-Request-Method": "POST"}
        status, response_headers, _ = send(server, method, "/v1/models", preflight)
        assert status == 403 and "Access-Control-Allow-Origin" not in response_headers
    assert send(server, method, "/v1/models", {"Origin": server.url})[0] in (200, 405)


def test_allowed_hosts_and_origins_are_accepted(folder):
    with run_server(
        folder, "--allow-origin", ALLOWED_ORIGIN, "--allow-host", "llm.example"
    ) as server:
        preflight = {
            "Origin": ALLOWED_ORIGIN,
            "Host": "llm.example",
            "Access-Control-Request-Method": "POST",
        }
        for method, path in (("OPTIONS", "/v1/completions"), ("GET", "/v1/models")):
            status, headers, _ = send(server, method, path, preflight)
            assert (status, headers["Access-Control-Allow-Origin"]) == (200, ALLOWED_ORIGIN)
        assert send(server, "GET", "/v1/models", {"Origin": "https://other.example"})[0] == 403


def test_only_listed_routes_and_fields_reach_an_engine(server_and_engine):
    server, engine = server_and_engine
    own = ("/invocations", "/slots/0", "/lora-adapters", "/v1/completions/../../props")
    for path in (*own, "/v1/load_lora_adapter", "/collective_rpc"):
        assert send(server, "POST", path, body=b'{"model": "m"}')[0] == 404
    assert send(server, "POST", "/props", body=b'{"model": "m"}')[0] == 405  # It is read-only.
    url, chat = (
        f"{server.url}/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Hi"}]},
    )
    assert fetch(url, chat | {"model": "/etc/passwd"})[0] == 404
    assert engine.read_records("requests") == []

    unsafe = {"chat_template": "{{ 1 }}", "id_slot": 0, "kv_transfer_params": {"remote_host": "a"}}
    assert fetch(url, chat | unsafe)[0] == 200
    (request,) = engine.read_records("requests")
    assert request["body"].keys().isdisjoint(unsafe)


def test_no_media_url_is_fetched_or_passed_on(server_and_engine):
    server, engine = server_and_engine
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        parts = [{"type": kind, kind: {"url": url}} for kind in ("audio_url", "video_url")]
        for target in (url, "file:///etc/hostname", f" {url}#data:image/png;base64,"):
            parts.append({"type": "image_url", "image_url": {"url": target}})
        for part in parts:
            body = {"messages": [{"role": "user", "content": [part]}]}
            assert fetch(f"{server.url}/v1/chat/completions", body)[0] == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert engine.read_records("requests") == []


@pytest.mark.parametrize("engine", ["builtin", "vllm"])
def test_pickled_weights_reach_no_engine(folder, tmp_path, engine):
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"\x80\x02.")
    vllm = FakeEngine(tmp_path / "bin", "vllm")
    arguments = ["--engine", engine, "--engine-path", vllm.program, "--port", 0]
    result = run_berth("serve", folder, *arguments)
    assert result.returncode == 2 and "only as pickles" in result.stderr
    assert vllm.read_records("starts") == []
