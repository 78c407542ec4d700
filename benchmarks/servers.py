"""Each side's command lines, and running one."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import peers


@dataclass(frozen=True)
class Setup:
    label: str
    command: list  # the port is appended
    env: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    log: str


def berth(model: Path, threads: int) -> Setup:
    return Setup(
        "Berth", [sys.executable, "-m", "berth", "serve", model, "--threads", threads, "--port"]
    )


def llama_setups(model: Path, threads: int, slots: int) -> list[Setup]:
    """The settings that change its speed on a CPU. A trial picks the best for each workload."""
    common = [peers.llama_server(), "-m", peers.q8_gguf(model), "-t", threads, "-tb", threads]
    common += ["-np", slots, "-c", 1024 * slots, "--cache-ram", 0]
    choices = [f"-fa {flash} -ub {batch}" for flash in ("on", "off") for batch in (128, 512)]
    if slots > 1:
        choices += ["-fa on -kvu", "-fa off -kvu"]
    choices += [f"-fa {flash} --load-mode none" for flash in ("on", "off")]
    return [Setup(f"llama-server {c}", [*common, *c.split(), "--port"]) for c in choices]


def ctranslate2_setups(model: Path, threads: int) -> list[Setup]:
    script = Path(__file__).with_name("ctranslate2_server.py")
    files = [peers.ctranslate2_model(model), model / "tokenizer.json"]
    command = [sys.executable, script, *files, threads, "int8"]
    mkl = {"CT2_USE_MKL": "1"}
    return [
        Setup("CTranslate2 oneDNN", command, {"CT2_USE_MKL": "0"}),
        Setup("CTranslate2 MKL", command, mkl),
        Setup("CTranslate2 MKL packed", command, {**mkl, "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}),
    ]


@contextlib.contextmanager
def running(setup: Setup):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log:
        command = [str(word) for word in [*setup.command, port]]
        process = subprocess.Popen(command, env=os.environ | setup.env, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 300
            while not _healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{setup.label} did not start:\n{Path(log.name).read_text()[-2000:]}")
                time.sleep(0.2)
            yield Server(url, process.pid, Path(log.name).read_text())
        finally:
            process.terminate()
            process.wait()


def _healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True
