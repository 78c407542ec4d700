"""Each limit accepts a request that is at it, and names its flag to one that is over it."""

import gzip
import json
import socket

import numpy as np
import openai
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support.servers import engine_url, fetch, run_server, wait_until
from tests.support.speech import RATE, encode_audio

MIB = 2**20
LIMITS = {
    "max-body-bytes": "1MiB",
    "max-upload-bytes": "1MiB",
    "max-tensor-bytes": "1MiB",
    "max-held-bytes": "1MiB",
    "max-json-depth": 6,
    "max-json-values": 5000,
    "max-messages": 3,
    "max-prompts": 4,
    "max-stop-strings": 2,
    "max-request-tokens": 256,
    "max-audio-seconds": 2,
}
SHORT = {"model": "m", "prompt": "a", "max_tokens": 1}
HI = {"role": "user", "content": "Hi"}
# This request streams megabytes of events in a few seconds.
LARGE_STREAM = {"prompt": ["a"] * 8, "n": 8, "max_tokens": 400, "ignore_eos": True, "logprobs": 20}


@pytest.fixture(scope="module")
def limited_server(random_checkpoint, whisper_tiny):
    models = [random_checkpoint("llama"), whisper_tiny, "--name", "m", "--name", "whisper"]
    options = [f"--{name}={value}" for name, value in LIMITS.items()]
    with run_server(*models, *options, "--grpc-port", 0) as server:
        server.wait_for("(?s)Serving .*Serving ")
        yield server


@pytest.fixture(scope="module")
def short_timeout_server(random_checkpoint):
    with run_server(random_checkpoint("llama"), "--name", "m", "--client-seconds", 1) as server:
        yield server


def open_request(server, body=b"", length=None, path="/v1/completions"):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect(server.address)
    size = "Transfer-Encoding: chunked" if length == "chunked" else f"Content-Length: {length}"
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\n{size}\r\n\r\n" if length else ""
    connection.sendall(head.encode() + body)
    return connection


def read_status(connection):
    with connection:
        return int(connection.recv(4096).split()[1])


def chat(**fields):
    return "chat/completions", {"model": "m", "messages": [HI], "max_tokens": 1, **fields}


def completion(**fields):
    return "completions", SHORT | fields


def pad_body(size_bytes):
    return "completions", json.dumps(SHORT).encode().ljust(size_bytes)


def nest_body(depth):
    return chat(chat_template_kwargs={"a": json.loads("[" * (depth - 2) + "]" * (depth - 2))})


@pytest.mark.parametrize(
    ("option", "status", "within", "beyond"),
    [
        ("max-body-bytes", 413, pad_body(MIB), pad_body(MIB + 1)),
        ("max-json-depth", 400, nest_body(6), nest_body(7)),
        ("max-json-depth", 400, completion(prompt='\\"[{' * 50), nest_body(500)),
        (
            "max-json-values",
            413,
            chat(chat_template_kwargs={"a": [0] * 4900, "b": "," * 9000}),
            chat(chat_template_kwargs={"a": [0] * 5000}),
        ),
        ("max-messages", 400, chat(messages=[HI] * 3), chat(messages=[HI] * 4)),
        ("max-prompts", 400, completion(prompt=["a"] * 4), completion(prompt=["a"] * 5)),
        ("max-prompts", 400, completion(prompt=[1] * 50), completion(prompt=[[1]] * 5)),
        ("max-stop-strings", 400, chat(stop=[*"ab"]), chat(stop=[*"abc"])),
        ("max-request-tokens", 400, chat(max_tokens=256), chat(max_tokens=257)),
        (
            "max-request-tokens",
            400,
            completion(prompt=[*"ab"], num_beams=4, max_tokens=32),
            completion(prompt=[*"ab"], num_beams=4, max_tokens=33),
        ),
        ("max-request-tokens", 400, completion(n=16), completion(n=17)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_is_accepted_at_a_limit_and_refused_over_it(
    limited_server, option, status, within, beyond
):
    assert fetch(f"{limited_server.url}/v1/{within[0]}", within[1])[0] == 200
    refused, answer = fetch(f"{limited_server.url}/v1/{beyond[0]}", beyond[1])
    assert (refused, answer["error"]["code"]) == (status, "limit_exceeded")
    assert f"--{option}" in answer["error"]["message"]


def test_an_oversized_body_is_refused_before_it_has_arrived(limited_server):
    assert read_status(open_request(limited_server, length=10**12)) == 413
    assert (
        read_status(open_request(limited_server, b"200000\r\n" + b" " * (MIB + 1), "chunked"))
        == 413
    )


def test_large_bodies_share_max_held_bytes(limited_server):
    large, url = pad_body(MIB // 2)[1], f"{limited_server.url}/v1/completions"

    def only_small_bodies_are_accepted():
        """Whichever large body grows second is refused, so this may need several tries."""
        with open_request(limited_server, b" " * (MIB - 1), MIB):
            return [fetch(url, body)[0] for body in (SHORT, large, SHORT)] == [200, 429, 200]

    wait_until(only_small_bodies_are_accepted)
    wait_until(lambda: fetch(url, large)[0] == 200)


def test_audio_over_the_duration_or_upload_limit_is_refused(limited_server):
    def transcribe(seconds, *form):
        file = encode_audio(np.zeros(int(seconds * RATE), np.float32), *form)
        return limited_server.client.audio.transcriptions.create(model="whisper", file=file)

    assert isinstance(transcribe(2).text, str)
    for option, *audio in [("audio-seconds", 2.1), ("audio-seconds", 600, "flac", "flac")]:
        with pytest.raises(openai.APIStatusError, match=f"413.*--max-{option}"):
            transcribe(*audio)
    with pytest.raises(openai.APIStatusError, match=r"413.*--max-upload-bytes"):
        transcribe(17)


def test_tensors_over_the_size_or_duration_limit_are_refused(limited_server):
    url = f"{limited_server.url}/v2/models/whisper/infer"
    status, answer = fetch(url, gzip.compress(b" " * 100 * MIB), {"Content-Encoding": "gzip"})
    assert status == 413 and "--max-tensor-bytes" in answer["error"]
    address = "127.0.0.1:" + limited_server.wait_for(r"gRPC is on port (\d+)")[1]
    for seconds, words in ((3, "--max-audio-seconds"), (17, "RESOURCE_EXHAUSTED")):
        samples = np.ones((1, seconds * RATE), np.float32)
        audio = tritonclient.grpc.InferInput("WAV", samples.shape, "FP32")
        with (
            tritonclient.grpc.InferenceServerClient(address) as client,
            pytest.raises(InferenceServerException, match=words),
        ):
            client.infer("whisper", [audio.set_data_from_numpy(samples)])


def test_refusals_take_little_memory(server):
    """Parsing either of the first two bodies would take 800 MB."""
    processes = [psutil.Process(server.process.pid), psutil.Process(server.replicas()[0]["pid"])]
    caps = {process: process.rlimit(psutil.RLIMIT_DATA) for process in processes}
    for process, (_, hard) in caps.items():
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 400 * MIB, hard))
    try:
        for status, body in [
            (413, b'{"prompt": [' + b"[]," * 10**7 + b"[]]}"),
            (413, b"[" * 30 * MIB),
            (400, {"prompt": "word " * 6 * MIB}),
            (400, {"prompt": ["a"] * 2048, "n": 128, "max_tokens": 400}),
            (200, {"prompt": "a", "max_tokens": 1}),
        ]:
            assert fetch(f"{server.url}/v1/completions", body)[0] == status
    finally:
        for process, cap in caps.items():
            process.rlimit(psutil.RLIMIT_DATA, cap)


def test_stalled_clients_and_oversized_headers_are_disconnected(short_timeout_server):
    stalled = [
        open_request(short_timeout_server),
        open_request(short_timeout_server, b"POST /v1"),
        open_request(short_timeout_server, b"{", 100),
    ]
    assert fetch(f"{short_timeout_server.url}/v1/completions", SHORT)[0] == 200
    assert list(map(read_status, stalled)) == [408] * 3
    assert (
        read_status(open_request(short_timeout_server, b"GET / HTTP/1.1\r\nX: " + b"a" * 2**16))
        == 431
    )


def test_a_client_that_waits_for_a_slow_engine_is_not_disconnected(short_timeout_server):
    engine = psutil.Process(short_timeout_server.replicas()[0]["pid"])
    engine.suspend()
    body = json.dumps(SHORT).encode()
    waiting = open_request(short_timeout_server, body, len(body))
    assert [read_status(open_request(short_timeout_server)) for _ in range(2)] == [408] * 2
    engine.resume()
    assert read_status(waiting) == 200


def test_a_client_that_never_reads_does_not_block_others(folder):
    body = json.dumps(LARGE_STREAM | {"stream": True}).encode()
    with run_server(folder, "--name", "m") as server, open_request(server, body, len(body)):
        wait_until(lambda: server.replicas()[0]["in_flight"])
        for _ in range(30):
            assert fetch(f"{server.url}/v1/completions", SHORT | {"max_tokens": 50})[0] == 200
        assert server.replicas()[0]["in_flight"] == 1


def test_the_work_of_a_client_that_never_reads_is_cancelled(short_timeout_server):
    body = json.dumps(LARGE_STREAM | {"stream": True}).encode()
    health = f"{engine_url(short_timeout_server.replicas()[0]['pid'])}/health"
    with open_request(short_timeout_server, body, len(body)):
        wait_until(lambda: short_timeout_server.replicas()[0]["in_flight"])
        wait_until(lambda: not short_timeout_server.replicas()[0]["in_flight"])
        wait_until(lambda: fetch(health)[1]["held_blocks"] == 0)
