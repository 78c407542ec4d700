"""Who may load and unload models, and what reaches the model manager."""

import pytest
from starlette.testclient import TestClient

from berth.config.settings import ServerConfig
from tests.support.scripted_gateway import make_gateway, make_model

LOCAL, REMOTE = "127.0.0.1", "192.0.2.1"  # only put in the ASGI scope
KEYED = ServerConfig(api_key=("user",))
WITH_ADMIN = ServerConfig(api_key=("user",), admin_key="admin")


def post(path, body, config=None, key=None, address=LOCAL, headers=None):
    gateway = make_gateway(make_model(), config=config)
    client = TestClient(gateway.app, "http://localhost", client=(address, 1), headers=headers)
    response = client.post(path, json=body, headers={"Authorization": f"Bearer {key}"})
    return response, gateway.router.manager.calls


@pytest.mark.parametrize(
    ("caller", "may_add", "may_unload"),
    [
        ({}, True, True),
        ({"address": REMOTE}, False, False),
        ({"headers": {"X-Forwarded-For": REMOTE}}, False, False),
        ({"config": KEYED, "key": "user"}, False, True),
        ({"config": WITH_ADMIN, "key": "user"}, False, False),
        ({"config": WITH_ADMIN, "key": "admin", "address": REMOTE}, True, True),
        ({"config": ServerConfig(admin_key="admin")}, False, False),
    ],
)
def test_adding_and_unloading_need_permission(caller, may_add, may_unload):
    for path, body, is_allowed in [
        ("/v1/load", {"model": "m"}, True),
        ("/v1/load", {"model": "new"}, may_add),
        ("/v1/load", {"model": "m", "context": 64}, may_add),
        ("/v1/unload", {"model": "m"}, may_unload),
    ]:
        response, calls = post(path, body, **caller)
        assert (response.status_code, bool(calls)) == (200 if is_allowed else 403, is_allowed)
        assert is_allowed or response.json()["error"]["code"] == "admin_key_required"


@pytest.mark.parametrize("prefix", ["", "/v1", "/v0", "/api/v0", "/api/v1"])
def test_load_works_under_each_of_lemonades_prefixes(prefix):
    response, calls = post(f"{prefix}/load", {"model_name": "org/new", "name": "n", "pinned": None})
    assert (response.json()["model_name"], calls) == ("n", [("load", "org/new", "n", {})])


def test_unload_with_no_body_unloads_every_model():
    assert post("/v1/unload", None)[1] == [("unload", "m")]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/load", {}, "model"),
        ("/v1/load", {"model": 3}, "model"),
        ("/v1/load", {"model": "a\0"}, "model"),
        ("/v1/load", {"model": "a", "model_name": "b"}, "model_name"),
        ("/v1/load", {"model": "m", "name": "other"}, "name"),
        ("/v1/load", {"model": "m", "engine_path": "a"}, "engine_path"),
        ("/v1/unload", {"model": "m", "force": True}, "force"),
    ],
)
def test_a_bad_field_is_named(path, body, param):
    response, calls = post(path, body)
    assert (response.status_code, response.json()["error"]["param"], calls) == (400, param, [])
