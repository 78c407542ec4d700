"""Times Berth and a peer in alternation, and prints a table. Run nothing else meanwhile."""

import argparse
import math
import sys
from dataclasses import replace
from functools import partial

import psutil

from benchmarks import limits, peers, servers, speculation
from benchmarks.pairs import HEADING, alternate, format_row
from benchmarks.shapes import write_checkpoint
from benchmarks.workloads import (
    LARGE_WORKLOADS,
    WIDTH_WORKLOADS,
    WORKLOADS,
    Prompts,
    Workload,
    download_model,
)
from berth.checkpoints.store import open_checkpoint
from berth.hardware.cpu import probe_cpu
from berth.models.registry import build_model_definition
from berth.models.tracing import compute_model_sizes

_ALLOWANCE_BYTES = 300e6
_LONG_TRIAL_SECONDS = 20  # A run this long averages out the drift, and is not repeated.
_PEER_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}  # the GGUF type closest to each of Berth's formats


def find_best_setup(setups: list[servers.Setup], work: Workload, prompts: Prompts) -> servers.Setup:
    """Tries the set-ups in rounds, so that a slow minute does not count against only one."""
    best = [math.inf] * len(setups)
    for _ in range(1 if work.clients * work.prompt_tokens > 1024 else 2):
        for index, setup in enumerate(setups):
            if min(1.5 * min(best), _LONG_TRIAL_SECONDS) < best[index] < math.inf:
                continue
            with servers.run_server(setup) as server:
                _warm_up(server, work, prompts)
                best[index] = min(best[index], work.run(server.url, work.make_prompts(prompts)))
    for setup, seconds in zip(setups, best, strict=True):
        print(f"  {setup.label}: {work.format_result(seconds)}", file=sys.stderr)
    return setups[best.index(min(best))]


def _warm_up(server: servers.Server, work: Workload, prompts: Prompts) -> None:
    replace(work, new_tokens=4, clients=1, times_decode_only=False).run(
        server.url, [prompts.take(16)]
    )


def compare(work: Workload, contenders: servers.Contenders, pairs: int) -> str:
    print(work.title, file=sys.stderr)
    prompts = Prompts(contenders.model)
    tokens = work.prompt_tokens + work.new_tokens
    setups = (
        contenders.ctranslate2()
        if work.width > 1
        else contenders.llama(work.clients, tokens, work.gguf_type or _PEER_TYPES[work.precision])
    )
    if work.times_decode_only:  # only the attention setting affects this workload
        setups = [setups[0], setups[-1]]
    peer = find_best_setup(setups, work, prompts)
    batches = [work.make_prompts(prompts) for _ in range(pairs)]
    with (
        servers.run_server(contenders.berth(work.precision, gguf_type=work.gguf_type)) as berth,
        servers.run_server(peer) as other,
    ):
        for server in (berth, other):
            _warm_up(server, work, prompts)
        timed = (partial(work.run, server.url) for server in (berth, other))
        times = alternate(*timed, batches[:1] * pairs if work.times_decode_only else batches)
    return format_row(work.title, peer.label, times, work.format_result, work.target)


def compare_widths(work: Workload, contenders: servers.Contenders, pairs: int) -> str:
    """Times beam search against greedy decoding. The ratio is the time that the beams take."""
    prompts, greedy = Prompts(contenders.model), replace(work, width=1)
    with servers.run_server(contenders.berth(gguf_type=work.gguf_type)) as berth:
        _warm_up(berth, work, prompts)

        def run(each: Workload, _: int) -> float:
            return each.run(berth.url, each.make_prompts(prompts))

        times = alternate(partial(run, greedy), partial(run, work), range(pairs))
    label = f"Berth at width {work.width}"
    return format_row(work.title, label, times, work.format_result, f"at most {work.target}")


def prepare_model(work: Workload, contenders: servers.Contenders) -> servers.Contenders:
    if not work.shape:
        return contenders
    model = write_checkpoint(work.shape, contenders.model)
    if work.gguf_type:
        peers.gguf(model, work.gguf_type, *work.shape.converter_flags)
    return replace(contenders, model=model)


def measure_memory(contenders: servers.Contenders) -> str:
    sizes, work = (
        compute_model_sizes(build_model_definition(open_checkpoint(contenders.model))),
        WORKLOADS["batch"],
    )
    weights_bytes = sizes.num_parameters  # their int8 scales count against the allowance
    # Each token has a key and a value, in float16.
    token_bytes = sum(2 * 2 * cache.num_kv_heads * cache.head_size for cache in sizes.kv_caches)
    cache_bytes = work.clients * (work.prompt_tokens + work.new_tokens) * token_bytes

    def line(when: str, pid: int, in_use_bytes: int) -> str:
        root = psutil.Process(pid)
        resident = sum(p.memory_info().rss for p in [root, *root.children(recursive=True)])
        limit = weights_bytes + in_use_bytes + _ALLOWANCE_BYTES
        return f"| {when} | {resident / 1e6:.0f} MB | {limit / 1e6:.0f} MB |"

    with servers.run_server(contenders.berth()) as berth:
        print(berth.log.splitlines()[-1], file=sys.stderr)
        rows = [line("Once loaded", berth.pid, 0)]
        work.run(berth.url, work.make_prompts(Prompts(contenders.model)))
        rows.append(line(f"After {work.title}", berth.pid, cache_bytes))
    header = "| Resident, all processes | Berth | Weights + cache in use + 300 MB |\n|---|---|---|"
    return "\n".join([header, *rows])


def main() -> None:
    parts = [*WORKLOADS, *LARGE_WORKLOADS, *WIDTH_WORKLOADS, "speculation", "limits", "memory"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=probe_cpu().cores)
    parser.add_argument("--avx2", action="store_true", help="restrict both servers to AVX2")
    options = parser.parse_args()
    model = download_model()
    contenders = servers.Contenders(model, options.threads, options.avx2)

    print(HEADING)
    for name, work in (WORKLOADS | LARGE_WORKLOADS | WIDTH_WORKLOADS).items():
        if name in options.only:
            measure = compare_widths if name in WIDTH_WORKLOADS else compare
            print(measure(work, prepare_model(work, contenders), options.pairs), flush=True)
    if "speculation" in options.only:
        print(*speculation.compare(contenders, options.pairs), sep="\n")
    if "limits" in options.only:
        print(limits.measure(options.threads))
    if "memory" in options.only:
        print(measure_memory(contenders))


if __name__ == "__main__":
    main()
