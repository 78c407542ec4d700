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

from benchmarks import servers
from benchmarks.pairs import format_spread
from benchmarks.workloads import Prompts, Workload, download_model

_ROUNDS = 5
_BIN = Path(sys.executable).parent
_ADDRESS = "127.0.0.1:6379"
_WORKLOADS = {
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
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            for straggler in psutil.wait_procs(descendants, timeout=15)[1]:
                straggler.kill()


@contextlib.contextmanager
def _cluster():
    options = ["--num-cpus=2", "--include-dashboard=false", "--disable-usage-stats", "--block"]
    subprocess.run([_BIN / "ray", "get-auth-token", "--generate"], capture_output=True)
    with _child(_BIN / "ray", "start", "--head", *options):
        check = [_BIN / "ray", "health-check", "--address", _ADDRESS]
        subprocess.run(check, capture_output=True, timeout=60, check=True)  # waits for the head
        yield


@contextlib.contextmanager
def _berth(model, *options):
    command = [sys.executable, "-m", "berth", "serve", model, "--threads", 2, *options, "--port"]
    with servers.run_server(servers.Setup("Berth", command)) as server:
        yield server.url


@contextlib.contextmanager
def _berth_serve_on_ray(model):
    with _cluster(), _berth(model, "--ray", _ADDRESS) as url:
        yield url


@contextlib.contextmanager
def _serve_run(model):
    arguments = ["berth.ray:build_app", f"model={model}", "threads=2", f"ray={_ADDRESS}"]
    with _cluster(), _child(_BIN / "serve", "run", "--address", _ADDRESS, *arguments):
        deadline = time.monotonic() + 300
        while not servers.is_healthy("http://127.0.0.1:8000"):
            assert time.monotonic() < deadline, "`serve run` did not start"
            time.sleep(0.5)
        yield "http://127.0.0.1:8000"


def _cpu_seconds():
    """Returns the CPU time of the engine, and that of all other child processes."""
    seconds = [0.0, 0.0]
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_engine = process.cmdline()[2:4] == ["-m", "berth.inference"]
            seconds[not is_engine] += sum(process.cpu_times()[:2])
    return seconds


def _measure(side, model, prompts):
    """Yields each workload's wall time, engine CPU time and other CPU time."""
    with side(model) as url:
        time.sleep(5)  # lets Ray finish starting
        _WORKLOADS["16 clients"].run(url, _WORKLOADS["16 clients"].make_prompts(prompts))
        for title, work in _WORKLOADS.items():
            batches = [
                work.make_prompts(prompts) for _ in range(9 if title == "first token" else 1)
            ]
            before = _cpu_seconds()
            seconds = statistics.median(work.run(url, batch) for batch in batches)
            yield title, (seconds, *(a - b for a, b in zip(_cpu_seconds(), before, strict=True)))


def main():
    if "RAY_TMPDIR" not in os.environ:
        sys.exit("Ray contacts outside addresses when it starts. Run this under tests/offline.")
    model = download_model()
    os.environ["BERTH_SPECULATION"] = "off"  # answers of a forced length often repeat
    sides = {
        "No Ray": _berth,
        "`berth serve --ray`": _berth_serve_on_ray,
        "`serve run`": _serve_run,
    }
    prompts, runs = Prompts(model), defaultdict(list)
    for _ in range(_ROUNDS):
        for label, side in sides.items():
            for title, figures in _measure(side, model, prompts):
                runs[title, label].append(figures)
    print("| Workload | Served by | Result | Relative to no Ray | Added CPU | Share of engine's |")
    print("|---|---|---|---|---|---|")
    for title, work in _WORKLOADS.items():
        tokens = work.clients * work.new_tokens
        for label in sides:
            pairs = list(zip(runs[title, label], runs[title, "No Ray"], strict=True))
            seconds = statistics.median(ours[0] for ours, _ in pairs)
            cells = [
                f"{tokens / seconds:.1f} tokens/s" if tokens > 1 else f"{seconds * 1000:.0f} ms"
            ]
            if label != "No Ray":
                cells.append(format_spread([plain[0] / ours[0] for ours, plain in pairs], ".2f"))
            if label != "No Ray" and tokens > 1:
                added = [ours[2] - plain[2] for ours, plain in pairs]
                cells.append(f"{statistics.median(added) * 1000 / tokens:.2f} ms")
                shares = [more / plain[1] for more, (_, plain) in zip(added, pairs, strict=True)]
                cells.append(format_spread(shares, ".1%"))
            print("|", " | ".join([title, label, *cells, *[""] * (4 - len(cells))]), "|")


if __name__ == "__main__":
    main()
