"""OpenAI's routes, in front of a scripted engine."""

import errno
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from berth.config.settings import ServerConfig
from tests.support.scripted_gateway import json_reply, make_gateway, make_model, make_replica


@pytest.mark.parametrize("prefix", ["", "/v1", "/v0", "/api/v0", "/api/v1"])
def test_every_route_works_under_each_prefix(prefix):
    gateway = make_gateway(make_model(make_replica(json_reply({}))))
    client = TestClient(gateway.app)
    routes = [route for route in gateway.app.routes if route.path.startswith("/v1/")]
    for route in (route for route in routes if route.path != "/v1/health"):
        path = prefix + route.path.removeprefix("/v1")
        assert client.put(path).status_code == 405, path  # an unknown path would give 404
    assert client.post(f"{prefix}/completions", json={"prompt": "a"}).status_code == 200
    assert client.get(f"{prefix}/models/m").json()["id"] == "m"


@pytest.mark.parametrize(
    "writer",
    ["berth.gateway.frontends.openai.audio.decode_audio", "tempfile.SpooledTemporaryFile.write"],
)
def test_a_full_disk_during_an_upload_gives_507(writer, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, fail)
    client = TestClient(make_gateway(make_model(task="speech")).app)
    response = client.post("/v1/audio/transcriptions", files={"file": b"audio"})
    assert (response.status_code, response.json()["error"]["code"]) == (507, "disk_full")


@pytest.mark.parametrize(
    ("fields", "limit"), [({}, -1), ({"truncate_prompt_tokens": 9}, 9), ({"truncate": False}, None)]
)
def test_truncating_embeddings_can_be_a_models_default(fields, limit):
    model = make_model(replica := make_replica(json_reply({})), task="embedding")
    model.config.truncates_embeddings = True
    TestClient(make_gateway(model).app).post("/v1/embeddings", json={"input": "a"} | fields)
    assert replica.client.bodies[0]["truncate_prompt_tokens"] == limit


def test_a_model_is_not_downloaded_until_its_draft_model_is(tmp_path):
    model, weights = make_model(), tmp_path / "draft.gguf"
    draft = SimpleNamespace(is_remote=True, weight_files=lambda: [weights])
    model.load_on_demand = True
    model.config.checkpoint.with_draft = (SimpleNamespace(is_remote=False), draft)
    client = TestClient(make_gateway(model).app)
    assert client.get("/v1/models/m").json()["downloaded"] is False
    weights.touch()
    assert client.get("/v1/models/m").json()["downloaded"] is True


def test_a_model_card_has_lemonades_fields_and_takes_anthropics_key_header():
    gateway = make_gateway(make_model(task="embedding"), config=ServerConfig(api_key=("k",)))
    response = TestClient(gateway.app).get("/api/v1/models", headers={"x-api-key": "k"})
    (card,) = response.json()["data"]
    assert (card["downloaded"], card["labels"], card["recipe"]) == (True, ["embeddings"], "builtin")
