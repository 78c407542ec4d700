import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest

from berth.controller.engine_client import EngineClient
from berth.engines.base import RequestTranslator
from berth.protocol.reply import Reply
from berth.ray.proxy import ReplicaProxy
from tests.support.virtual_time import run_in_virtual_time

BODY = b'{"prompt":  "a", "only_the_engine_knows": 1}'


@pytest.fixture
def replica():
    client = mock.create_autospec(EngineClient, instance=True)
    client.translator = RequestTranslator()
    client.post_payload.side_effect = lambda *_: contextlib.nullcontext(Reply(b"{}"))
    return SimpleNamespace(client=client)


def post(proxy, key, path="/v1/completions"):
    """Call the proxy as an ASGI server would, and return the status of its response."""
    headers = [(b"authorization", f"Bearer {key}".encode())]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
    incoming = [{"type": "http.request", "body": BODY}, {"type": "http.disconnect"}]
    send = mock.AsyncMock()
    run_in_virtual_time(proxy(scope, mock.AsyncMock(side_effect=incoming), send))
    return send.call_args_list[0].args[0]["status"]


def test_a_token_admits_one_request_whose_body_is_forwarded_untouched(replica):
    proxy = ReplicaProxy(replica)
    with proxy.issue_token() as token:
        assert [post(proxy, key) for key in ("wrong", token.key, token.key)] == [401, 200, 401]
        assert token.finished.is_set()
    replica.client.post_payload.assert_called_once_with("/v1/completions", BODY)


def test_an_unused_token_expires_with_its_context(replica):
    proxy = ReplicaProxy(replica)
    with proxy.issue_token() as token:
        pass
    assert post(proxy, token.key) == 401


def test_only_inference_routes_are_forwarded(replica):
    proxy = ReplicaProxy(replica)
    with proxy.issue_token() as token:
        assert post(proxy, token.key, "/metrics") == 404
    replica.client.post_payload.assert_not_called()


def test_a_replica_that_is_restarting_answers_502():
    proxy = ReplicaProxy(SimpleNamespace(client=None))
    with proxy.issue_token() as token:
        assert post(proxy, token.key) == 502
