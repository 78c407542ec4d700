"""Times Berth against the fastest peer on one case, and records a row as soon as it is measured."""

import contextlib
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import limits, results, servers, trials
from benchmarks.cases import Case
from benchmarks.pairs import alternate_all, format_cells
from benchmarks.workloads import Prompts, Workload
from berth.checkpoints.converted import find_converted_files
from berth.checkpoints.store import open_checkpoint

_COLUMNS = ["Workload", "Fastest peer", "Berth", "Peer", "Speed-up (range)"]
_COLUMNS += ["Berth's share of the hardware limit"]


@dataclass(frozen=True)
class Comparison:
    """The settings that all cases of a run share.

    Attributes:
        contenders: Its model is SmolLM2, whose tokenizer the random models have too.
        resumes: Whether rows that the results file has under the same conditions are skipped.
    """

    contenders: servers.Contenders
    peers: Sequence[servers.Peer]
    pairs: int
    results_path: Path
    trials_path: Path
    resumes: bool = False

    def open_table(self, name: str, columns: Sequence[str], versions: list[str]) -> results.Table:
        contenders = self.contenders
        conditions = {"cpu": f"{results.describe_cpu()} ({contenders.instruction_set})"}
        conditions |= {"threads": contenders.threads, "pairs": self.pairs, "peers": versions}
        name += "-avx2" if contenders.avx2 else ""
        return results.Table(self.results_path, name, columns, conditions)

    def choose_peer(self, case: Case, work: Workload) -> servers.Setup:
        """Returns the set-up, on the case's own file, that was fastest on its trial file."""
        smollm = self.contenders.model
        on_trial_file, on_file = (
            [
                setup
                for peer in self.peers
                for setup in peer.list_setups(gguf, work, self.contenders)
            ]
            for gguf in (case.write_trial_gguf(smollm), case.write_gguf(smollm))
        )
        versions, prompts = [peer.version for peer in self.peers], Prompts(smollm)
        return on_file[
            trials.find_fastest(on_trial_file, work, prompts, self.trials_path, versions)
        ]

    def run(self, case: Case) -> None:
        versions = [f"{peer.name} {peer.version}" for peer in self.peers]
        table = self.open_table(case.table, _COLUMNS, versions)
        smollm, prompts = self.contenders.model, Prompts(self.contenders.model)
        chosen = {}
        for work in case.workloads:
            titles = [case.format_title(precision, work) for precision in case.precisions]
            print(f"{titles[0]} ({self.contenders.instruction_set})", file=sys.stderr)
            peer = self.choose_peer(case, work)
            if not (self.resumes and all(table.has_row(title, peer.label) for title in titles)):
                chosen[work] = peer
        if not chosen:
            return

        with contextlib.ExitStack() as stack:
            urls, costs = [], []
            for precision in case.precisions:
                model = case.write_model(smollm, precision)
                setup = replace(self.contenders, model=model).berth(precision)
                urls.append(stack.enter_context(servers.run_server(setup)).url)
                costs.append(_read_cost(case.write_gguf(smollm), model, precision))
            for work, peer in chosen.items():
                *ours, theirs = self._measure(work, urls, peer, prompts)
                limit = self._measure_limit(work)
                for precision, times, cost in zip(case.precisions, ours, costs, strict=True):
                    title = case.format_title(precision, work)
                    cells = format_cells(title, peer.label, (times, theirs), work.format_result)
                    cells.append(_format_share(work, cost, statistics.median(times), limit))
                    table.write_row(cells)
                    print(
                        f"| {self.contenders.instruction_set} | {' | '.join(cells)} |", flush=True
                    )

    def _measure(
        self, work: Workload, urls: list[str], peer: servers.Setup, prompts: Prompts
    ) -> list[list[float]]:
        """Returns the seconds of each of Berth's servers, and then the peer's."""
        batches = [work.make_prompts(prompts) for _ in range(self.pairs)]
        if work.times_decode_only:
            batches = batches[:1] * self.pairs
        with servers.run_server(peer) as other:
            urls = [*urls, other.url]
            for url in urls:
                work.warm_up(url, prompts)
            times = alternate_all([partial(work.run, url) for url in urls], batches)
        print(f"  seconds: {[[round(x, 3) for x in each] for each in times]}", file=sys.stderr)
        return times

    def _measure_limit(self, work: Workload) -> float | None:
        """The limits are measured beside each row, because shared cores drift."""
        threads = self.contenders.threads
        if _is_memory_bound(work):
            return limits.measure_memory_rate(threads)
        return limits.measure_multiply_add_rate(threads, self.contenders.instruction_set)


def _is_memory_bound(work: Workload) -> bool:
    return work.clients == 1 and not work.times_first_token


def _read_cost(gguf: Path, model: Path, precision: str) -> limits.TokenCost:
    cost = limits.TokenCost.read(gguf)
    if precision == "stored":
        return cost
    # These models are dense and have tied embeddings, so a token reads all of the converted file.
    sizes = find_converted_files(open_checkpoint(model).path)
    sizes = [size for path, size in sizes.items() if f"-{precision}-" in path.name]
    return replace(cost, weight_bytes=max(sizes, default=0))


def _format_share(
    work: Workload, cost: limits.TokenCost, seconds: float, limit: float | None
) -> str:
    if not limit or not cost.weight_bytes:
        return ""
    if _is_memory_bound(work):
        share = work.new_tokens * cost.weight_bytes / seconds / limit
        return f"{share:.0%} of {limit / 1e9:.1f} GB/s"
    multiply_adds = (work.prompt_tokens + work.new_tokens - 1) * cost.layer_multiply_adds
    multiply_adds += work.new_tokens * cost.head_multiply_adds
    return f"{work.clients * multiply_adds / seconds / limit:.0%} of {limit / 1e9:,.0f} GMAC/s"
