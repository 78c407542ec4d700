"""The commands, with their flags, defaults, exit statuses and JSON output."""

import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.released.harness import (
    assert_contains,
    assert_has_released_keys,
    load_data,
    run_berth,
    run_json,
)

FLAGS = load_data("flags")
SEGMENT = {
    "id": 0,
    "seek": 0,
    "start": 0.0,
    "end": 1.0,
    "text": " Hello.",
    "tokens": [1],
    "temperature": 0.0,
    "avg_logprob": -0.1,
    "compression_ratio": 1.0,
    "no_speech_prob": 0.0,
}
TRANSCRIPT = {
    "type": "transcript.text.done",
    "task": "transcribe",
    "language": "english",
    "duration": 1.0,
    "text": "Hello.",
    "segments": [SEGMENT],
}


class RecordingHandler(BaseHTTPRequestHandler):
    """Answers as an OpenAI server would, and records each POST."""

    def do_GET(self):
        self.respond("application/json", json.dumps({"data": [{"id": "first"}, {"id": "second"}]}))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        choice = {"index": 0, "text": "Hi.", "delta": {"content": "Hi."}, "finish_reason": "stop"}
        event = TRANSCRIPT if "/audio/" in self.path else {"choices": [choice]}
        self.respond("text/event-stream", f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n")

    def respond(self, content_type, text):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def recorder():
    with ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def test_every_command_accepts_its_released_flags():
    """The parser refuses an unknown flag before it acts on --help, as the last two cases show."""
    cases = [[command, *flags] for command, flags in FLAGS.items()]
    cases += [["serve", "--no-such-flag"], ["no-such-command"]]
    script = """
import contextlib, io, json, sys
from berth.__main__ import main
for case in json.load(sys.stdin):
    sys.argv[1:] = [*case, "--help"]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            main()
    except SystemExit as end:
        print(end.code)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(cases), capture_output=True, text=True
    )
    assert result.stdout.split() == ["0"] * len(FLAGS) + ["2", "2"], result.stderr


def test_global_flags_are_there():
    assert re.fullmatch(r"berth \d\S+\n", run_berth("--version").stdout)
    env = {"_BERTH_COMPLETE": "complete_bash", "COMP_WORDS": "berth --", "COMP_CWORD": "1"}
    flags = {"--version", "--install-completion", "--show-completion", "--help"}
    assert flags <= set(run_berth(env=env).stdout.split())


def test_plan_json_has_the_released_keys(files):
    plan = run_json(
        *("plan", files / "llama", "--json", "--hardware", files / "hardware.json"),
        *("--name", "a", "--name", "b"),
        *("--device", "cuda:0", "--device", "cuda:1", "--context", "4k"),
    )
    assert_has_released_keys("plan", plan)
    replicas = [{"devices": ["cuda:0"]}, {"devices": ["cuda:1"]}]
    assert_contains(plan, {"models": [{"name": "a", "context": 4096, "replicas": replicas}]})


def test_plan_json_lists_alternatives(files, tmp_path):
    config = json.loads((files / "llama/config.json").read_text())
    config |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = run_json("plan", tmp_path, "--json", "--hardware", "4xRTX-4090")
    assert_has_released_keys("plan with alternatives", plan)


def test_plan_reads_hardware_and_engine_version_from_variables(files):
    env = {"BERTH_HARDWARE": "3xH100"}
    assert len(run_json("plan", files / "llama", "--json", env=env)["models"][0]["replicas"]) == 3
    result = run_berth("plan", files / "llama", env=env | {"BERTH_ENGINE_VERSION": "nonsense"})
    assert (result.returncode, result.stdout) == (2, "") and "nonsense" in result.stderr


@pytest.mark.parametrize("command", ["devices", "engines"])
def test_listing_json_has_the_released_keys(command):
    assert_has_released_keys(command, run_json(command, "--json"))


def test_openapi_document_lists_the_released_routes():
    document = run_json("schema", "openapi")
    assert document["openapi"].startswith("3.1")
    listed = {
        f"{method.upper()} {path}" for path, item in document["paths"].items() for method in item
    }
    assert set(load_data("routes")["openapi"]) <= listed


def test_run_gives_its_command_the_server_and_returns_its_status(smollm, files):
    script = 'echo "$OPENAI_BASE_URL|$OPENAI_API_KEY|$BERTH_API_KEY|$DERIVED"; exit 7'
    result = run_berth(
        *("run", smollm, "--port", 0, "--device", "cpu", "--on-demand", "--api-key", "secret"),
        *("--env-file", files / "engine.env", "--", "sh", "-c", script),
    )
    assert result.returncode == 7, result.stderr
    assert re.fullmatch(
        r"http://127\.0\.0\.1:\d+/v1\|secret\|secret\|hello there!\n", result.stdout
    )


def test_bench_keeps_its_defaults_and_json_keys(recorder):
    report = run_json("bench", recorder.url, "--json")
    assert_has_released_keys("bench", report)
    assert_contains(report, {"model": "first", "clients": 1, "requests": 8, "failed": 0})
    path, _, body = recorder.requests[-1]
    body = json.loads(body)
    assert path == "/v1/chat/completions" and body.get("num_beams", 1) == 1
    assert_contains(body, {"max_tokens": 64, "ignore_eos": True, "stream": True})
    assert len(body["messages"][0]["content"].split()) == 128


def test_bench_flags_reach_its_requests(recorder):
    flags = "--model second --concurrency 2 --requests 3 --prompt-tokens 5 --max-tokens 6"
    flags += " --num-beams 4 --completions --no-ignore-eos --api-key secret --json"
    assert_contains(run_json("bench", recorder.url, *flags.split()), {"clients": 2, "requests": 3})
    path, authorization, body = recorder.requests[-1]
    body = json.loads(body)
    assert (path, authorization) == ("/v1/completions", "Bearer secret")
    assert_contains(body, {"model": "second", "max_tokens": 6, "num_beams": 4})
    assert len(body["prompt"].split()) == 5 and not body.get("ignore_eos")


def test_chat_flags_and_commands_reach_its_requests(recorder):
    flags = ["--system", "Be brief.", "--beams", 2, "--max-tokens", 6, "--temperature", 0.5]
    lines = "one\n/beams 3\n/model second\n/system Be kind.\n/clear\n/help\ntwo\n/quit\nthree\n"
    result = run_berth("chat", "first", *flags, env={"BERTH_URL": recorder.url}, stdin=lines)
    assert result.returncode == 0 and result.stdout.startswith("Hi.\n"), result.stderr
    first, second = (json.loads(body) for _, _, body in recorder.requests)
    assert_contains(first, {"model": "first", "num_beams": 2, "max_tokens": 6, "temperature": 0.5})
    assert_contains(second, {"model": "second", "num_beams": 3})
    assert [message["content"] for message in first["messages"]] == ["Be brief.", "one"]
    assert [message["content"] for message in second["messages"]] == ["Be kind.", "two"]


def test_transcribe_flags_reach_its_request(recorder, tmp_path):
    (tmp_path / "talk.wav").write_bytes(b"audio")
    result = run_berth(
        *("transcribe", tmp_path / "talk.wav", "--url", recorder.url, "--model", "whisper"),
        *("--beam-size", 3, "--language", "de", "--prompt", "Names", "--translate"),
        *("--output-dir", tmp_path / "out"),
    )
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out/talk.txt").read_text().strip() == "Hello."
    ((path, _, body),) = recorder.requests
    fields = dict(re.findall(r'; name="(\w+)"(?s:.*?)\r\n\r\n(.*)\r\n', body.decode()))
    assert path == "/v1/audio/translations"
    expected = {"model": "whisper", "num_beams": "3", "language": "de", "prompt": "Names"}
    assert_contains(fields, expected | {"file": "audio"})
