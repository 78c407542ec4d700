"""Requests of ten times the typical size: python -m benchmarks.scaling"""

import io
import json
import socket
import statistics
import sys
import time
import urllib.request
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil

from benchmarks import servers
from berth.client.connection import Connection
from tests.support.speech import RATE, synthesize_monologue

_TEXT, _SPEECH = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
_ROUNDS = 3


def _setup(model):
    command = [sys.executable, "-m", "berth", "serve", model, "--grpc-port", "off"]
    return servers.Setup("Berth", [*command, "--speculation", "off", "--port"])


def _body(**fields):
    fresh = {"cache_salt": str(time.monotonic_ns()), "temperature": 0, "ignore_eos": True}
    return {"max_tokens": 16, **fresh, **fields}


def _complete(url, **fields):
    Connection(url, None).call("/v1/completions", _body(**{"prompt": [9] * 32} | fields))


def _chat(url, count):
    messages = [{"role": ("user", "assistant")[n % 2], "content": "Yes."} for n in range(count)]
    Connection(url, None).call("/v1/chat/completions", _body(messages=messages))


def _complete_concurrently(url, clients):
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(_complete, [url] * clients))


def _transcribe(url, seconds):
    with wave.open(file := io.BytesIO(), "wb") as audio:
        audio.setparams((1, 2, RATE, 0, "NONE", ""))
        audio.writeframes(
            np.int16(np.resize(synthesize_monologue(6)[0], seconds * RATE) * 2**14).tobytes()
        )
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    form = (
        head + file.getvalue() + b"\r\n--b--",
        {"Content-Type": "multipart/form-data; boundary=b"},
    )
    urllib.request.urlopen(urllib.request.Request(f"{url}/v1/audio/transcriptions", *form)).read()


_SIZES = [
    ("Tokens in a prompt", 500, lambda url, n: _complete(url, prompt=[9] * n)),
    ("Tokens in an answer", 100, lambda url, n: _complete(url, max_tokens=n)),
    ("Messages", 20, _chat),
    ("Prompts", 16, lambda url, n: _complete(url, prompt=[[100 + i] * 32 for i in range(n)])),
    ("Beams", 4, lambda url, n: _complete(url, num_beams=n, max_tokens=64)),
    ("Stop strings", 4, lambda url, n: _complete(url, stop=[f"<{i}>" for i in range(n)])),
    ("KiB in a body", 1024, lambda url, n: _complete(url, user="a" * 1024 * n)),
    ("Clients at once", 20, _complete_concurrently),
    ("Seconds of speech", 60, _transcribe),
]


def _seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def _peak_bytes(processes):
    lines = [
        line for p in processes for line in Path(f"/proc/{p.pid}/status").read_text().split("\n")
    ]
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def _cost(work, size):
    """Measures one request on a new server, since a process keeps memory that it once used."""
    with servers.run_server(_setup(_SPEECH if work is _transcribe else _TEXT)) as server:
        work(server.url, 1)
        root = psutil.Process(server.pid)
        processes = [root, *root.children(recursive=True)]
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        before = _peak_bytes(processes)
        return _seconds(work, server.url, size), (_peak_bytes(processes) - before) / 1e6


def measure_growth():
    print("| Size | Seconds | More memory, MB |\n|---|---|---|")
    for title, typical, work in _SIZES:
        rounds = [[_cost(work, size) for size in (typical, 10 * typical)] for _ in range(_ROUNDS)]
        (short, small), (long, large) = np.median(rounds, axis=0)
        cells = f"{short:.2f}, {long:.2f} ({long / short:.1f}x) | {small:.0f}, {large:.0f}"
        print(f"| {title}: {typical:,}, {10 * typical:,} | {cells} |", flush=True)


def measure_interference():
    endless = {"max_tokens": 8000, "stream": True, "logprobs": 20}
    bodies = {
        "nothing": None,
        "a stream that is never read": _body(prompt="a", **endless),
    }
    print("| A request of 16 tokens, beside | Seconds |\n|---|---|")
    with servers.run_server(_setup(_TEXT)) as server:
        for title, body in bodies.items():
            times = []
            for salt in range(_ROUNDS):
                with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as other:
                    if body:
                        data = json.dumps(body | {"cache_salt": str(salt)})
                        head = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(data)}"
                        other.sendall(f"{head}\r\n\r\n{data}".encode())
                    time.sleep(1)
                    times.append(_seconds(_complete, server.url))
            print(f"| {title} | {statistics.median(times):.2f} |", flush=True)


if __name__ == "__main__":
    measure_growth()
    measure_interference()
