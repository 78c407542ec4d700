"""Times Berth and a peer in alternation, and prints a table. Run nothing else meanwhile."""

import argparse
import math
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from benchmarks import servers
from benchmarks.workloads import WORKLOADS, Prompts, Workload
from berth.checkpoints.config import read_config
from berth.hardware.cpu import probe_cpu

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_SETTLE_SECONDS = 0.3  # lets the other side's threads stop spinning
_ALLOWANCE_BYTES = 300e6


def best_setup(setups: list[servers.Setup], work: Workload, prompts: Prompts) -> servers.Setup:
    """Rounds over all the settings, so that a slow minute does not count against one alone."""
    best = [math.inf] * len(setups)
    for _ in range(2 if work.clients > 1 else 3):
        for index, setup in enumerate(setups):
            if 2 * min(best) < best[index] < math.inf:
                continue
            with servers.running(setup) as server:
                replace(work, new_tokens=2, clients=1).seconds(server.url, [prompts.take(16)])
                best[index] = min(best[index], work.seconds(server.url, work.prompts(prompts)))
    for setup, seconds in zip(setups, best, strict=True):
        print(f"  {setup.label}: {work.figure(seconds)}", file=sys.stderr)
    return setups[best.index(min(best))]


def compare(work: Workload, sides: servers.Sides, pairs: int) -> str:
    print(work.title, file=sys.stderr)
    prompts = Prompts(sides.model)
    setups = sides.ctranslate2() if work.width > 1 else sides.llama(work.clients)
    peer = best_setup(setups, work, prompts)

    ours, theirs = [], []
    with servers.running(sides.berth()) as berth, servers.running(peer) as other:
        turns = [(berth, ours), (other, theirs)]
        for _ in range(1 + pairs):  # the first pair only warms up
            batch = work.prompts(prompts)
            for server, times in turns:
                time.sleep(_SETTLE_SECONDS)
                times.append(work.seconds(server.url, batch))
            turns.reverse()
    ratios = [b / a for a, b in zip(ours[1:], theirs[1:], strict=True)]
    figures = " | ".join(work.figure(statistics.median(times[1:])) for times in (ours, theirs))
    spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {work.title} | {peer.label} | {figures} | {spread} | {work.target}x |"


def memory(sides: servers.Sides) -> str:
    config, work = read_config(sides.model), WORKLOADS["batch"]
    weights_bytes = config.matrix_weights  # a byte each; their scales come out of the allowance
    token_bytes = 2 * 2 * config.num_hidden_layers * config.kv_heads * config.head_size
    cache_bytes = work.clients * (work.prompt_tokens + work.new_tokens) * token_bytes

    def row(when: str, pid: int, in_use_bytes: int) -> str:
        root = psutil.Process(pid)
        resident = sum(p.memory_info().rss for p in [root, *root.children(recursive=True)])
        limit = weights_bytes + in_use_bytes + _ALLOWANCE_BYTES
        return f"| {when} | {resident / 1e6:.0f} MB | {limit / 1e6:.0f} MB |"

    with servers.running(sides.berth()) as berth:
        print(berth.log.splitlines()[-1], file=sys.stderr)
        rows = [row("Once loaded", berth.pid, 0)]
        work.seconds(berth.url, work.prompts(Prompts(sides.model)))
        rows.append(row(f"After {work.title}", berth.pid, cache_bytes))
    header = "| Resident, all processes | Berth | Weights + cache in use + 300 MB |\n|---|---|---|"
    return "\n".join([header, *rows])


def main() -> None:
    parts = [*WORKLOADS, "memory"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--threads", type=int, default=probe_cpu().cores)
    parser.add_argument("--avx2", action="store_true", help="hold every side to AVX2")
    options = parser.parse_args()
    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    sides = servers.Sides(model, options.threads, options.avx2)

    if chosen := [work for name, work in WORKLOADS.items() if name in options.only]:
        rows = [compare(work, sides, options.pairs) for work in chosen]
        print("| Work | Peer at its best | Berth | Peer | Ratio (range) | Target |")
        print("|---|---|---|---|---|---|", *rows, "", sep="\n")
    if "memory" in options.only:
        print(memory(sides))


main()
