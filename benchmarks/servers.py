"""Command lines for Berth and its peers, and a context manager that runs one."""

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

CTRANSLATE2_LIBRARIES = {
    "oneDNN": {"CT2_USE_MKL": "0"},
    "MKL packed": {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"},
}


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


@dataclass(frozen=True)
class Contenders:
    """Berth's set-up, and each peer's candidate set-ups, of which a trial picks the fastest."""

    model: Path
    threads: int
    avx2: bool

    def berth(
        self, precision: str = "int8", speculation: str = "off", gguf_type: str | None = None
    ) -> Setup:
        """Speculation is off by default, because answers of a forced length often repeat."""
        model = peers.gguf(self.model, gguf_type) if gguf_type else self.model
        command = [sys.executable, "-m", "berth", "serve", model, "--threads", self.threads]
        command += ["--engine", "builtin", "--precision", "stored" if gguf_type else precision]
        command += ["--speculation", speculation, "--port"]
        label = "Berth without speculation" if speculation == "off" else "Berth"
        return Setup(label, command, {"BERTH_KERNELS": "avx2"} if self.avx2 else {})

    def llama(self, slots: int, tokens: int, gguf_type: str) -> list[Setup]:
        file = peers.gguf(self.model, gguf_type)
        common = [peers.llama_server(self.avx2), "-m", file, "-t", self.threads, "-np", slots]
        common += ["-c", max(1024, tokens + 256) * slots, "--cache-ram", 0]
        common += ["--ctx-checkpoints", 0]  # no prompt is repeated, so saving states is a waste
        extras = [
            "",
            "-ub 128",
            "--load-mode none",
            "--no-repack",
            *(["-kvu"] if slots > 1 else []),
        ]
        choices = [f"-fa on {extra}".strip() for extra in extras] + ["-fa off"]
        return [Setup(f"llama-server {c}", [*common, *c.split(), "--port"]) for c in choices]

    def ctranslate2(self) -> list[Setup]:
        script = Path(__file__).with_name("ctranslate2_server.py")
        files = [peers.ctranslate2_model(self.model), self.model / "tokenizer.json"]
        limits = ("CT2_FORCE_CPU_ISA", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
        env = dict.fromkeys(limits if self.avx2 else (), "AVX2")
        command = [sys.executable, script, *files]
        # CTranslate2 wakes its threads for each product. If waking is slow, one thread is faster.
        return [
            Setup(f"CTranslate2 {name}, threads: {threads}", [*command, threads], env | more)
            for threads in dict.fromkeys([1, self.threads])
            for name, more in CTRANSLATE2_LIBRARIES.items()
        ]


@contextlib.contextmanager
def run_server(setup: Setup):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log:
        command = [str(word) for word in [*setup.command, port]]
        process = subprocess.Popen(command, env=os.environ | setup.env, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 900
            while not is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{setup.label} did not start:\n{Path(log.name).read_text()[-2000:]}")
                time.sleep(0.2)
            yield Server(url, process.pid, Path(log.name).read_text())
        finally:
            process.terminate()
            process.wait()


def is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True
