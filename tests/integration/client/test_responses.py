"""How the client reads good and bad responses, from a scripted server on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from berth.client.chat import ChatSession
from berth.client.connection import Connection
from berth.client.load_test import run_load
from berth.client.transcription import TranscriptionClient
from berth.errors import BerthError

DELTA = 'data: {"choices": [{"index": 0, "delta": {"content": "Hi"}}]}\n\n'
FINISH = 'data: {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}\n\n'
STREAM = "text/event-stream"
TRANSCRIPT = {"type": "transcript.text.done", "task": "transcribe", "language": "en", "duration": 3}


class ScriptedHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.headers.get("Authorization"), content))
        if self.path.startswith("/moved/"):
            self.send_response(307)
            self.send_header("Location", self.server.new_url + self.path.removeprefix("/moved"))
            self.end_headers()
            return
        status, content_type, body = self.server.response
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def respond_with(server):
    """Set the server's response, and return a connection to the server."""

    def respond_with(body, status=200, content_type="application/json"):
        server.response = status, content_type, body
        return Connection(f"http://127.0.0.1:{server.server_port}", None)

    return respond_with


@pytest.fixture
def transcribe(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"the audio")
    transcriber = TranscriptionClient(
        translate=False, word_timestamps=False, response_format="verbose_json"
    )
    return lambda connection: transcriber.transcribe(connection, tmp_path / "a.wav", print)


@pytest.mark.parametrize(("host", "forwarded"), [("127.0.0.1", "Bearer key"), ("localhost", None)])
def test_upload_follows_a_redirect_and_keeps_the_key_from_other_origins(
    server, respond_with, transcribe, host, forwarded
):
    url = respond_with(f"data: {json.dumps(TRANSCRIPT)}\n\n", content_type=STREAM).url
    server.new_url = f"http://{host}:{server.server_port}"
    assert json.loads(transcribe(Connection(f"{url}/moved", "key")))["duration"] == 3
    assert [key for key, _ in server.requests] == ["Bearer key", forwarded]
    assert all(b"the audio" in content for _, content in server.requests)


def test_load_test_counts_a_redirect_as_a_failure(server, respond_with):
    server.new_url = respond_with("{}").url
    (result,), _ = run_load(Connection(f"{server.new_url}/moved", None), [{"prompt": "a"}], 1)
    assert result.error.startswith("307") and len(server.requests) == 1


@pytest.mark.parametrize(("status", "exit_status"), [(401, 2), (404, 2), (413, 2), (502, 1)])
def test_upload_refused_with_any_4xx_is_bad_input(respond_with, transcribe, status, exit_status):
    with pytest.raises(BerthError) as raised:
        transcribe(respond_with("<html>", status))
    assert raised.value.exit_status == exit_status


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
