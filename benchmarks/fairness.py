"""How a small request and an 8,000-token prompt slow each other. Run nothing else meanwhile."""

import argparse
import math
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks import servers
from benchmarks.results import PUBLISHED, Table, describe_cpu
from benchmarks.workloads import Prompts, Workload, download_model
from berth.checkpoints.store import open_checkpoint
from berth.hardware.cpu import probe_cpu
from berth.inference.config import EngineConfig
from berth.inference.core import step_budget
from berth.inference.core.engine import EngineCore
from berth.inference.core.request import EngineRequest
from berth.inference.sampling.params import SamplingParams

_CONTEXT = 8192
_SMALL = Workload("16 tokens in, 16 out", target=3, prompt_tokens=16, new_tokens=16)
_LONG = Workload("8,000 tokens in", target=1.15, prompt_tokens=8000, new_tokens=1)
_ARRIVALS = (0.02, 0.25, 0.5, 0.75, 0.95)  # As parts of the long prompt's time alone.
_COLUMNS = ("Request", "Measured", "Baseline", "Ratio", "Target")

Result = tuple[str, float, float, float]  # A title, seconds, the baseline's seconds, and a target.


def measure_over_http(url: str, prompts: Prompts) -> list[Result]:
    """Times each request alone, and then sends five small ones during one long prompt."""

    def run(work: Workload) -> float:
        return work.run(url, work.make_prompts(prompts))

    small_times = [run(_SMALL) for _ in range(5)][2:]
    long_alone = run(_LONG)
    small_times += [run(_SMALL) for _ in range(3)]
    beside = {}
    with ThreadPoolExecutor(1) as pool:
        start, long = time.perf_counter(), pool.submit(run, _LONG)
        for arrival in _ARRIVALS:
            time.sleep(max(0, start + arrival * long_alone - time.perf_counter()))
            title = f"A small request, {arrival:.0%} into the long prompt's time"
            if long.done():
                print(
                    f"The long prompt ended before the arrival at {arrival:.0%}.", file=sys.stderr
                )
                break
            beside[title] = run(_SMALL)
    small_alone = statistics.median(small_times + [run(_SMALL) for _ in range(3)])
    return [
        *((title, seconds, small_alone, _SMALL.target) for title, seconds in beside.items()),
        ("The long prompt beside all of those", long.result(), long_alone, _LONG.target),
    ]


def measure_time_bound(model: Path, threads: int, prompts: Prompts) -> list[Result]:
    """Times the long prompt alone in this process, with and without the bound on a step's time.

    The engine that is behind takes the next step, so that drift in the machine's speed affects
    both alike.
    """
    config = EngineConfig(open_checkpoint(model), "int8", _CONTEXT, _CONTEXT, threads)
    bound = step_budget.MAX_LONG_PREFILL_TIME
    engines = {limit: EngineCore.from_config(config) for limit in (bound, math.inf)}
    for engine in engines.values():
        _add_request(engine, _SMALL, prompts)
        while engine.has_unfinished_requests:
            engine.step()
        _add_request(engine, _LONG, prompts)
    seconds = dict.fromkeys(engines, 0.0)
    while unfinished := [limit for limit in engines if engines[limit].has_unfinished_requests]:
        limit = min(unfinished, key=lambda limit: _count_computed_tokens(engines[limit]))
        with mock.patch.object(step_budget, "MAX_LONG_PREFILL_TIME", limit):
            start = time.perf_counter()
            engines[limit].step()
            seconds[limit] += time.perf_counter() - start
    title = "The long prompt alone, against steps of 256 tokens"
    return [(title, seconds[bound], seconds[math.inf], _LONG.target)]


def _count_computed_tokens(engine: EngineCore) -> int:
    return sum(request.sequences[0].num_computed for request in engine.scheduler.running)


def _add_request(engine: EngineCore, work: Workload, prompts: Prompts) -> None:
    params = SamplingParams(max_tokens=work.new_tokens, temperature=0, seed=0)
    engine.add_request(0, EngineRequest(prompts.take(work.prompt_tokens), params, lambda *_: b""))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fairness", description=__doc__)
    parser.add_argument("--threads", type=int, default=probe_cpu().cores)
    parser.add_argument("--results", type=Path, default=PUBLISHED, help="the file to write")
    options = parser.parse_args()
    model = download_model()
    prompts, setup = Prompts(model), servers.Contenders(model, options.threads, avx2=False).berth()
    *command, port_flag = setup.command
    setup = replace(setup, command=[*command, "--context", _CONTEXT, port_flag])
    with servers.run_server(setup) as server:
        results = measure_over_http(server.url, prompts)
    results += measure_time_bound(model, options.threads, prompts)

    conditions = {"cpu": describe_cpu(), "threads": options.threads}
    table = Table(options.results, "fairness", _COLUMNS, conditions, parser.prog)
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    for title, seconds, baseline, target in results:
        times = f"{seconds:.2f} s", f"{baseline:.2f} s"
        cells = [title, *times, f"{seconds / baseline:.2f}x", f"at most {target}x"]
        table.write_row(cells)
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
