"""How the client reads good and bad responses, from a scripted server on loopback."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from berth.client.chat import ChatSession
from berth.client.connection import Connection
from berth.client.load_test import run_load
from berth.errors import BerthError

DELTA = 'data: {"choices": [{"index": 0, "delta": {"content": "Hi"}}]}\n\n'
FINISH = 'data: {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}\n\n'
STREAM = "text/event-stream"


class ScriptedHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content_type, body = self.server.response
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET


@pytest.fixture
def respond_with():
    """Set the server's response, and return a connection to the server."""

    def respond_with(body, status=200, content_type="application/json"):
        server.response = status, content_type, body
        return Connection(f"http://127.0.0.1:{server.server_port}", None)

    with HTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield respond_with
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "exit_status", "code"),
    [
        (404, '{"error": {"message": "No.", "code": "model_not_found"}}', 2, "model_not_found"),
        (503, '{"error": {"message": "No.", "code": "draining"}}', 1, "draining"),
        (401, "", 2, "invalid_api_key"),
        (404, "<html>", 1, "invalid_response"),
        (200, "<html>", 1, "invalid_response"),
        (200, "[]", 1, "invalid_response"),
    ],
)
def test_bad_response_has_its_exit_status_and_code(respond_with, status, body, exit_status, code):
    with pytest.raises(BerthError) as raised:
        respond_with(body, status).call("/v1/load", {})
    assert (raised.value.exit_status, raised.value.code) == (exit_status, code)


def test_refused_connection_is_reported():
    with socket.socket() as unlistening, pytest.raises(BerthError) as raised:
        unlistening.bind(("127.0.0.1", 0))
        Connection(f"http://127.0.0.1:{unlistening.getsockname()[1]}", None).fetch_status()
    assert raised.value.code == "connection_failed"


@pytest.mark.parametrize(("status", "body"), [(200, '{"ok": true}'), (404, "")])
def test_status_of_another_server_is_refused(respond_with, status, body):
    with pytest.raises(BerthError, match="not Berth"):
        respond_with(body, status).fetch_status()


@pytest.mark.parametrize(
    ("ending", "code"),
    [("", "stream_cut"), ('data: {"error": {"message": "No."}}\n\n', "stream_error")],
)
def test_chat_forgets_an_exchange_that_fails(respond_with, ending, code):
    session, deltas = ChatSession(respond_with(DELTA + ending, content_type=STREAM), "m"), []
    with pytest.raises(BerthError) as raised:
        session.send("Hello", lambda text, is_reasoning: deltas.append(text))
    assert (raised.value.code, deltas, session.messages) == (code, ["Hi"], [])


@pytest.mark.parametrize(
    ("body", "content_type", "output_tokens"),
    [
        (DELTA * 2 + "data: [DONE]\n\n", STREAM, 2),
        ((": comment\n\n" + DELTA * 3 + FINISH).replace("\n", "\r\n"), STREAM, 3),
        ('{"usage": {"completion_tokens": 4}}', "application/json", 4),
    ],
)
def test_load_test_counts_tokens_from_any_server(respond_with, body, content_type, output_tokens):
    (result,), _ = run_load(respond_with(body, content_type=content_type), [{"prompt": "a"}], 1)
    assert (result.error, result.output_tokens) == (None, output_tokens)
