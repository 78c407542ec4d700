"""Command lines for Berth and its peers, and a context manager that runs one."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import peers
from benchmarks.workloads import Workload
from berth.inference.executors.cpu import _kernels

LLAMA_CPP = "llama.cpp"
# `-lm none` reads the weights into the heap, which can have huge pages, in place of mapping them.
LLAMA_CPP_FLAGS = ", ".join(
    f"-lm none -fa {flags}" for flags in ("on", "off", "on --no-repack", "on -kvu --no-repack")
)
_EXIT_SECONDS = 5  # Some peers now and then hang as they exit.
_BATCH_FLAGS = {"-kvu", "-np"}  # These mean nothing for one client.
# Berth keeps its weights on huge pages. With this, glibc gives them to a peer's weights too.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
CTRANSLATE2_LIBRARIES = {
    "oneDNN": {"CT2_USE_MKL": "0"},
    "MKL packed": {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"},
}


@dataclass(frozen=True)
class Setup:
    label: str
    command: list  # the port is appended
    env: dict = field(default_factory=dict)
    folder: Path | None = None  # the working directory


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    log: str


@dataclass(frozen=True)
class Contenders:
    """Berth's set-up and CTranslate2's, with the threads and instructions that all servers get."""

    model: Path
    threads: int
    avx2: bool

    @property
    def instruction_set(self) -> str:
        return "avx2" if self.avx2 else _kernels.instruction_sets()[0]

    def berth(self, precision: str = "int8", speculation: str = "off") -> Setup:
        """Speculation is off by default, because answers of a forced length often repeat."""
        command = [sys.executable, "-m", "berth", "serve", self.model, "--threads", self.threads]
        command += ["--engine", "builtin", "--precision", precision]
        command += ["--speculation", speculation, "--port"]
        label = "Berth without speculation" if speculation == "off" else "Berth"
        return Setup(label, command, {"BERTH_KERNELS": self.instruction_set})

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


@dataclass(frozen=True)
class Peer:
    """A server that has llama-server's options and API, with the sets of flags to try on it."""

    name: str
    command: tuple[Path, ...]
    flag_sets: tuple[str, ...]
    version: str

    def list_setups(self, gguf: Path, work: Workload, contenders: Contenders) -> list[Setup]:
        # A slot for each client, and no more context than they need, since spare room costs time.
        slot_tokens = (work.prompt_tokens + work.new_tokens) // 256 * 256 + 256
        command = [*self.command, "-m", gguf, "-t", contenders.threads, "-tb", contenders.threads]
        command += ["-np", work.clients, "-c", work.clients * slot_tokens, "--host", "127.0.0.1"]
        # No prompt is repeated, so saving prompts and states would only waste the peer's time.
        command += ["--cache-ram", 0, "--ctx-checkpoints", 0]
        return [
            Setup(
                f"{self.name} `{flags}`" if flags else self.name,
                [*command, *shlex.split(flags), "--port"],
                _HUGE_PAGES,
                gguf.parent,  # Some forks write a log into the working directory.
            )
            for flags in self.flag_sets
            if work.clients > 1 or _BATCH_FLAGS.isdisjoint(flags.split())
        ]


@contextlib.contextmanager
def run_server(setup: Setup):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log:
        command = [str(word) for word in [*setup.command, port]]
        process = subprocess.Popen(
            command, cwd=setup.folder, env=os.environ | setup.env, stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + 900
            while not is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    ending = Path(log.name).read_text(errors="replace")[-2000:]
                    raise RuntimeError(f"{setup.label} did not start:\n{ending}")
                time.sleep(0.05)
            yield Server(url, process.pid, Path(log.name).read_text(errors="replace"))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            process.kill()
            process.wait()


def is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True
