"""This checkout against another version of Berth: python -m benchmarks.regression PYTHON

PYTHON is the interpreter of an environment that has the other version. The gateway's rows need wrk.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import proxies, servers
from benchmarks.pairs import alternate, format_spread
from benchmarks.workloads import Prompts, Workload, download_model

# Shared cores drift within seconds, so many short runs resolve a few percent better than long ones.
_WORKLOADS = (
    Workload("1 client, 16 in, 24 out", 1, 16, 24),
    Workload("16 clients, 16 in, 16 out", 1, 16, 16, clients=16),
)


@contextlib.contextmanager
def _run_both(commands, caches):
    """Runs both versions. Each has its own weight cache, or it would delete the other's file."""
    with contextlib.ExitStack() as stack:
        setups = [
            servers.Setup("Berth", command, {"BERTH_WEIGHT_CACHE": str(caches / str(index))})
            for index, command in enumerate(commands)
        ]
        yield [stack.enter_context(servers.run_server(setup)).url for setup in setups]


def _print_row(title, unit, rates):
    ratios = [ours / theirs for ours, theirs in zip(*rates, strict=True)]
    ours, theirs = (f"{statistics.median(each):,.1f} {unit}" for each in rates)
    print(f"| {title} | {ours} | {theirs} | {format_spread(ratios, '.3f')} |", flush=True)


def compare_engines(pythons, folder, pairs):
    model = download_model()
    prompts = Prompts(model)
    arguments = ["-m", "berth", "serve", model, "--speculation", "off", "--port"]
    with _run_both([[python, *arguments] for python in pythons], folder) as urls:
        for work in _WORKLOADS:
            batches = [work.make_prompts(prompts) for _ in range(1 + pairs)]
            times = alternate(*(partial(work.run, url) for url in urls), batches)
            tokens = work.clients * work.new_tokens
            rates = [[tokens / seconds for seconds in each[1:]] for each in times]  # less warm-up
            _print_row(work.title, "tokens/s", rates)


def compare_gateways(pythons, folder, pairs):
    commands = [["taskset", "-c", 0, *proxies.make_berth_command(p, folder)] for p in pythons]
    with _run_both(commands, folder) as urls:
        measures = [partial(proxies.measure_request_rate, folder, url) for url in urls]
        for title, stream in (("Gateway", False), ("Gateway, streams of 100 chunks", True)):
            rates = alternate(*measures, [stream] * (1 + pairs))
            _print_row(title, "requests/s", [each[1:] for each in rates])


def main():
    parts = {"engine": compare_engines, "gateway": compare_gateways}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regression", description=__doc__)
    parser.add_argument("python", type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--pairs", type=int, default=41)
    options = parser.parse_args()
    print("| Workload | This checkout | The other | Ratio (range) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            parts[name]([sys.executable, options.python], Path(folder), options.pairs)


if __name__ == "__main__":
    main()
