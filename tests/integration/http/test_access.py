"""Who gets in, and what a request can make the server touch."""

import http.client
import json
import socket

import psutil
import pytest

from berth.config.settings import ServerConfig
from berth.gateway.openapi import build_openapi_document
from berth.server.http_server import HttpServer
from tests.support.fake_engine import FakeEngine
from tests.support.servers import bearer, engine_url, fetch, run_berth, run_server
from tests.support.shapes import write_dense_gguf

KEYS = ("first-sesame", "second-sesame")
ADMIN_KEY = "admin-sesame"
OPEN_PATHS = {"/health", "/live", "/v2/health/live", "/v2/health/ready"}
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
PAGE = "https://app.example"


def send(server, method, path, headers=None, body=None):
    """The path goes as it is written."""
    connection = http.client.HTTPConnection(*server.address)
    connection.request(method, path, body, headers or {})
    with connection.getresponse() as response:
        return response.status, response.headers, response.read()


@pytest.fixture(scope="module")
def locked(random_checkpoint):
    keys = ["--api-key", KEYS[0], f"--api-key={KEYS[1]}", "--admin-key", ADMIN_KEY]
    with run_server(random_checkpoint("llama"), "--name", "m", *keys, key=KEYS[0]) as server:
        yield server


@pytest.fixture
def relayed(tmp_path):
    """A server whose engine notes all that reaches it."""
    engine = FakeEngine(tmp_path / "engine", "llama-server")
    model = write_dense_gguf(tmp_path / "m.gguf", 0.01, layers=2, context=2048)
    with run_server(model, "--name", "m", "--engine-path", engine.program) as server:
        yield server, engine


def test_every_route_but_health_needs_the_key(locked):
    routed = {
        route.path.partition("{")[0] for route in HttpServer(ServerConfig(), print).app.routes
    }
    documented = {path.replace("{name}", "m") for path in build_openapi_document()["paths"]}
    paths = routed | documented | {"/api/v1/models", "/api/v0/load", "/nothing"}
    paths |= {"/health/../status", "/health/%2e%2e/status", "//status", "/status?/health"}
    for path in paths - OPEN_PATHS:
        assert {send(locked, method, path)[0] for method in METHODS} == {401}, path
    assert {send(locked, "GET", path)[0] for path in OPEN_PATHS} == {200}
    assert send(locked, "GET", "/status", {"Host": "localhost/health?"})[0] == 401


def test_only_a_whole_key_will_do(locked):
    near = [KEYS[0][:-1], KEYS[0] + "x", KEYS[0].upper(), "", "é", " ".join(KEYS)]
    for headers in [*map(bearer, near), {"Authorization": f"Basic {KEYS[0]}"}]:
        assert send(locked, "GET", "/v1/models", headers)[0] == 401
    assert fetch(f"{locked.url}/v1/completions", b" " * 2**24)[0] == 401
    for key in (*KEYS, ADMIN_KEY):
        assert send(locked, "GET", "/v1/models", bearer(key))[0] == 200


def test_no_key_shows_anywhere(locked, folder):
    send(locked, "GET", "/v1/models", bearer("wrong-sesame"))
    shown = [locked.log, *(str(p.environ()) for p in locked.descendants())]
    shown += [str(p.cmdline()) for p in (psutil.Process(locked.process.pid), *locked.descendants())]
    for path in ("/", "/status", "/metrics", "/v1/health", "/v1/models", "/v2/models/m/config"):
        shown.append(send(locked, "GET", path, bearer(KEYS[0]))[2].decode())
    for more in ([], ["--json"]):
        plan = run_berth("plan", folder, *more, env={"BERTH_API_KEY": KEYS[0]})
        shown.append(plan.stdout + plan.stderr)
    refused = run_berth("serve", folder, "--api-key", "sesame\u00e9")
    assert refused.returncode == 2
    engine_key = psutil.Process(locked.replicas()[0]["pid"]).environ()["BERTH_ENGINE_KEY"]
    assert not any("sesame" in text for text in [*shown, refused.stderr])
    assert engine_key not in locked.log + json.dumps(locked.status())


def test_an_engine_takes_no_clients_key(locked):
    url = engine_url(locked.replicas()[0]["pid"])
    assert fetch(f"{url}/v1/models", headers=bearer(KEYS[0]))[0] == 401


def test_keys_share_no_cached_prompt(locked):
    def cached_tokens(key, **more):
        body = {"prompt": "A private matter. " * 10, "max_tokens": 1, **more}
        usage = fetch(f"{locked.url}/v1/completions", body, bearer(key))[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens(KEYS[0]) == 0 < cached_tokens(KEYS[0])
    assert cached_tokens(KEYS[1], cache_salt="berth-key-0:") == 0
    assert cached_tokens(KEYS[1]) == 0 < cached_tokens(KEYS[1])


@pytest.mark.parametrize("host", ["0.0.0.0", "0"])
def test_beyond_loopback_takes_a_key_or_a_choice(folder, host):
    result = run_berth("serve", folder, "--host", host, "--port", 0)
    assert result.returncode == 2 and "--allow-anonymous" in result.stderr


@pytest.mark.parametrize(("more", "status"), [("--allow-anonymous", 200), ("--api-key=k", 401)])
def test_with_either_it_listens(folder, more, status):
    with run_server(folder, "--host", "0.0.0.0", more) as server:
        assert fetch(f"{server.url}/v1/models")[0] == status


def test_a_file_cannot_make_that_choice(folder, tmp_path):
    path = tmp_path / "deployment.json"
    path.write_text(json.dumps({"allow_anonymous": True, "models": [{"source": str(folder)}]}))
    result = run_berth("serve", path, "--host", "0.0.0.0", "--port", 0)
    assert result.returncode == 2 and "--trust-files" in result.stderr


@pytest.mark.parametrize("method", METHODS)
def test_other_sites_pages_are_refused(server, method):
    own = server.url.removeprefix("http://")
    strangers = [{"Host": "rebound.example"}, {"Host": "localhost.example"}, {"Origin": "null"}]
    for headers in [*strangers, {"Origin": PAGE}, {"Origin": f"http://{own}.example"}]:
        asking = headers | {"Access-Control-Request-Method": "POST"}
        status, answered, _ = send(server, method, "/v1/models", asking)
        assert status == 403 and "Access-Control-Allow-Origin" not in answered
    assert send(server, method, "/v1/models", {"Origin": server.url})[0] in (200, 405)


def test_named_sites_and_hosts_are_let_in(folder):
    with run_server(folder, "--allow-origin", PAGE, "--allow-host", "llm.example") as server:
        asking = {"Origin": PAGE, "Host": "llm.example", "Access-Control-Request-Method": "POST"}
        for method, path in (("OPTIONS", "/v1/completions"), ("GET", "/v1/models")):
            status, headers, _ = send(server, method, path, asking)
            assert (status, headers["Access-Control-Allow-Origin"]) == (200, PAGE)
        assert send(server, "GET", "/v1/models", {"Origin": "https://other.example"})[0] == 403


def test_only_listed_routes_reach_an_engine(relayed):
    server, engine = relayed
    own = ("/invocations", "/slots/0", "/props", "/lora-adapters", "/v1/completions/../../props")
    for path in (*own, "/v1/load_lora_adapter", "/collective_rpc"):
        assert send(server, "POST", path, body=b'{"model": "m"}')[0] == 404
    for fields in ({"model": "/etc/passwd"}, {"chat_template": "{{ 1 }}"}, {"lora": []}):
        body = {"messages": [{"role": "user", "content": "Hi"}], **fields}
        assert fetch(f"{server.url}/v1/chat/completions", body)[0] in (400, 404)
    assert engine.read_records("requests") == []


def test_no_media_url_is_fetched_or_passed_on(relayed):
    server, engine = relayed
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"
        parts = [{"type": kind, kind: {"url": url}} for kind in ("audio_url", "video_url")]
        for target in (url, "file:///etc/hostname", f" {url}#data:image/png;base64,"):
            parts.append({"type": "image_url", "image_url": {"url": target}})
        for part in parts:
            body = {"messages": [{"role": "user", "content": [part]}]}
            assert fetch(f"{server.url}/v1/chat/completions", body)[0] == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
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
