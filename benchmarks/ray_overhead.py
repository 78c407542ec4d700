"""One replica with Ray and without: make bench-ray

Each side is started afresh for each round, so that Ray's idle processes never slow the other.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from benchmarks import servers
from benchmarks.workloads import Prompts, Workload

_ROUNDS = 5
_BIN = Path(sys.executable).parent
_ADDRESS = "127.0.0.1:6379"
_WORKS = {
    "1 client": Workload("", 0, 16, 256, 1),
    "16 clients": Workload("", 0, 16, 64, 16),
    "first token": Workload("", 0, 16, 1, 1),
}


@contextlib.contextmanager
def _child(*command):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as process:
        try:
            yield
        finally:
            family = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            for straggler in psutil.wait_procs(family, timeout=15)[1]:
                straggler.kill()


@contextlib.contextmanager
def _cluster():
    options = ["--num-cpus=2", "--include-dashboard=false", "--disable-usage-stats", "--block"]
    subprocess.run([_BIN / "ray", "get-auth-token", "--generate"], capture_output=True)
    with _child(_BIN / "ray", "start", "--head", *options):
        check = [_BIN / "ray", "health-check", "--address", _ADDRESS]
        subprocess.run(check, capture_output=True, timeout=60, check=True)  # it waits
        yield


@contextlib.contextmanager
def _berth(model, *options):
    command = [sys.executable, "-m", "berth", "serve", model, "--threads", 2, *options, "--port"]
    with servers.running(servers.Setup("Berth", command)) as server:
        yield server.url


@contextlib.contextmanager
def _own_ports(model):
    with _cluster(), _berth(model, "--ray", _ADDRESS) as url:
        yield url


@contextlib.contextmanager
def _behind_the_proxy(model):
    arguments = ["berth.ray:build_app", f"model={model}", "threads=2", f"ray={_ADDRESS}"]
    with _cluster(), _child(_BIN / "serve", "run", "--address", _ADDRESS, *arguments):
        deadline = time.monotonic() + 300
        while not servers.healthy("http://127.0.0.1:8000"):
            assert time.monotonic() < deadline, "`serve run` did not start"
            time.sleep(0.5)
        yield "http://127.0.0.1:8000"


def _cpu_seconds():
    """The engine's, and that of every other process but this one."""
    seconds = [0.0, 0.0]
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_engine = process.cmdline()[2:4] == ["-m", "berth.inference"]
            seconds[not is_engine] += sum(process.cpu_times()[:2])
    return seconds


def _measure(side, model, prompts):
    """For each work: its seconds, and the engine's and the rest's CPU seconds."""
    with side(model) as url:
        time.sleep(5)  # Ray's start-up ends
        _WORKS["16 clients"].seconds(url, _WORKS["16 clients"].prompts(prompts))
        for title, work in _WORKS.items():
            batches = [work.prompts(prompts) for _ in range(9 if title == "first token" else 1)]
            before = _cpu_seconds()
            seconds = statistics.median(work.seconds(url, batch) for batch in batches)
            yield title, (seconds, *(a - b for a, b in zip(_cpu_seconds(), before, strict=True)))


def _spread(values, style):
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def fetch():
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def main():
    if "RAY_TMPDIR" not in os.environ:
        sys.exit("Ray calls out as it starts. Run this under tests/offline.")
    model = fetch()
    os.environ["BERTH_SPECULATION"] = "off"  # forced answers often loop, each in its own way
    sides = {"No Ray": _berth, "`berth serve --ray`": _own_ports, "`serve run`": _behind_the_proxy}
    prompts, runs = Prompts(model), defaultdict(list)
    for _ in range(_ROUNDS):
        for label, side in sides.items():
            for title, figures in _measure(side, model, prompts):
                runs[title, label].append(figures)
    print(
        "| Work | Way in | Result | Speed, of no Ray's | CPU added for a token | Of the engine's |"
    )
    print("|---|---|---|---|---|---|")
    for title, work in _WORKS.items():
        tokens = work.clients * work.new_tokens
        for label in sides:
            pairs = list(zip(runs[title, label], runs[title, "No Ray"], strict=True))
            seconds = statistics.median(ours[0] for ours, _ in pairs)
            cells = [
                f"{tokens / seconds:.1f} tokens/s" if tokens > 1 else f"{seconds * 1000:.0f} ms"
            ]
            if label != "No Ray":
                cells.append(_spread([plain[0] / ours[0] for ours, plain in pairs], ".2f"))
            if label != "No Ray" and tokens > 1:
                added = [ours[2] - plain[2] for ours, plain in pairs]
                cells.append(f"{statistics.median(added) * 1000 / tokens:.2f} ms")
                shares = [more / plain[1] for more, (_, plain) in zip(added, pairs, strict=True)]
                cells.append(_spread(shares, ".1%"))
            print("|", " | ".join([title, label, *cells, *[""] * (4 - len(cells))]), "|")


if __name__ == "__main__":
    main()
