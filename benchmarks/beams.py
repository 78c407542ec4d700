"""Beam search against CTranslate2, and against Berth's own greedy decoding."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import servers, trials
from benchmarks.cases import CASES
from benchmarks.pairs import alternate, format_cells, format_spread
from benchmarks.workloads import Prompts, Workload

PEER_COLUMNS = ["Workload", "Peer at its best", "Berth", "Peer", "Speed-up (range)"]
WIDTH_COLUMNS = ["8 tokens in, 48 out", "Width 1", "Width 4"]
WIDTH_COLUMNS += ["Time at width 4, relative to width 1 (range)"]


def compare_with_ctranslate2(
    contenders: servers.Contenders, pairs: int, trials_path: Path, version: str
) -> Iterator[list[str]]:
    prompts, setups = Prompts(contenders.model), contenders.ctranslate2()
    for width in (4, 8):
        work = Workload(f"Width {width}, 32 in, 64 out", 1, 32, 64, width=width)
        peer = setups[trials.find_fastest(setups, work, prompts, trials_path, version)]
        with servers.run_server(contenders.berth()) as berth, servers.run_server(peer) as other:
            for server in (berth, other):
                work.warm_up(server.url, prompts)
            batches = [work.make_prompts(prompts) for _ in range(pairs)]
            times = alternate(partial(work.run, berth.url), partial(work.run, other.url), batches)
        yield format_cells(work.title, peer.label, times, work.format_result)


def compare_widths(contenders: servers.Contenders, pairs: int) -> Iterator[list[str]]:
    """llama-server has no beam search, so on these models Berth is compared with itself."""
    prompts, beams = Prompts(contenders.model), Workload("", 1, 8, 48, width=4)
    greedy = replace(beams, width=1)

    def run(url: str, work: Workload, _: int) -> float:
        return work.run(url, work.make_prompts(prompts))

    for case in (CASES[name] for name in ("hybrid", "gemma-4", "gpt-oss")):
        setup = replace(contenders, model=case.write_gguf(contenders.model)).berth("stored")
        with servers.run_server(setup) as berth:
            beams.warm_up(berth.url, prompts)
            times = alternate(*(partial(run, berth.url, w) for w in (greedy, beams)), range(pairs))
        rates = [beams.format_result(statistics.median(each)) for each in times]
        ratios = [wide / narrow for narrow, wide in zip(*times, strict=True)]
        yield [case.title, *rates, format_spread(ratios, unit="x")]
