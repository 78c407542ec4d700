"""The share of a decoding step in which only one thread works, and the barriers in a layer.

    python -m benchmarks.serial_share [MODEL] [--threads N] [--record]

This steps the real engine in the benchmark's own process. Time outside the thread pool's parallel
regions is serial. So is part of the time within them: if T threads together idle there for I
seconds, at barriers or behind a single task, that equals I / (T - 1) seconds of serial work.
"""

import argparse
import random
import statistics
import time
from collections import Counter
from pathlib import Path

from benchmarks import results, shapes
from benchmarks.workloads import download_model
from berth.checkpoints.store import open_checkpoint
from berth.hardware.cpu import probe_cpu
from berth.inference.config import EngineConfig
from berth.inference.core.engine import EngineCore
from berth.inference.core.request import EngineRequest
from berth.inference.executors.cpu import _kernels
from berth.inference.sampling.params import SamplingParams
from berth.utils.units import pluralize

DECODINGS = {"greedy": {"temperature": 0}, "top-p 0.95": {"temperature": 0.8, "top_p": 0.95}}
PARTS = ("scheduling", "inputs", "sampling", "kernels")


class StepProfiler:
    """Times an engine's steps, and divides their serial seconds among `PARTS`."""

    def __init__(self, engine: EngineCore, threads: int) -> None:
        self._engine, self._threads = engine, threads
        self._totals: Counter[str] = Counter()
        self._part, self._since = "scheduling", time.perf_counter()
        self._wrap(engine.executor, "execute_model", "sampling")
        self._wrap(engine.executor, "forward", "kernels")
        self._wrap(engine.executor._graph.inputs, "fill", "inputs")

    def step(self) -> Counter[str]:
        self._switch_to("scheduling")
        self._totals = Counter()
        self._engine.step()
        self._switch_to("scheduling")
        return self._totals.copy()

    def _wrap(self, owner: object, method: str, part: str) -> None:
        function = getattr(owner, method)

        def timed(*arguments):
            outer = self._switch_to(part)
            result = function(*arguments)
            self._switch_to(outer)
            return result

        setattr(owner, method, timed)

    def _switch_to(self, part: str) -> str:
        """Charge the time since the last switch to the present part, and return that part."""
        regions, inner_barriers, region_seconds, task_seconds = _kernels.profile_threads(True)
        previous, seconds = self._part, time.perf_counter() - self._since
        idle_seconds = self._threads * region_seconds - task_seconds
        self._totals[previous] += seconds - region_seconds + idle_seconds / (self._threads - 1)
        self._totals["seconds"] += seconds
        if previous == "kernels":
            self._totals["regions"] += regions
            self._totals["barriers"] += regions + inner_barriers
        self._part, self._since = part, self._since + seconds
        return previous


def _count_decoding(engine: EngineCore) -> int:
    return sum(request.sequences[0].num_uncomputed == 1 for request in engine.scheduler.running)


def measure(engine, profiler, clients, decoding, arguments) -> list[Counter[str]]:
    """Return the profiles of steps in which every client decodes one token."""
    prompt = random.Random(0).choices(range(3, 256), k=arguments.prompt)
    for client in range(clients):  # They share the prompt's blocks, which shortens the prefill.
        params = SamplingParams(max_tokens=arguments.steps + 64, seed=client, **decoding)
        request = EngineRequest([*prompt, client], params, lambda token_id, is_first: b" word")
        engine.add_request(client, request)
    for _ in range(64):
        engine.step()
        if _count_decoding(engine) == clients:
            break
    steps = [profiler.step() for _ in range(arguments.steps)]
    if _count_decoding(engine) < clients:
        raise RuntimeError("Some clients were not decoding in the measured steps.")
    for client in range(clients):
        engine.abort(client)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", type=Path, help="by default, the 3B shape in Q4_K_M")
    parser.add_argument("--record", action="store_true", help="write the rows to the results file")
    parser.add_argument("--threads", type=int, default=probe_cpu().cores)
    parser.add_argument("--precision", help="stored for a GGUF, and otherwise int8")
    parser.add_argument("--prompt", type=int, default=128, help="tokens")
    parser.add_argument("--steps", type=int, default=31)
    arguments = parser.parse_args()
    if arguments.threads < 2:
        parser.error("A serial share needs at least 2 threads.")
    if arguments.record and arguments.model:
        parser.error("The results file holds only the default model's rows.")
    model = arguments.model or shapes.write_gguf(shapes.LLAMA_3B, download_model(), "Q4_K_M")
    checkpoint = open_checkpoint(model)
    precision = arguments.precision or ("stored" if model.is_file() else "int8")
    context = arguments.prompt + arguments.steps + 128
    config = EngineConfig(
        checkpoint, precision, context, 16 * context, arguments.threads, speculation=False
    )
    engine = EngineCore.from_config(config)
    profiler, num_layers = StepProfiler(engine, arguments.threads), len(checkpoint.shape.layers)

    print(f"{model.name}, {arguments.threads} threads, medians of the steps\n")
    titles = ["Workload", "Step", "Serial share", *map(str.capitalize, PARTS)]
    titles += ["Regions in a layer", "Barriers in a layer"]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    conditions = {"cpu": results.describe_cpu(), "threads": arguments.threads}
    command = "python -m benchmarks.serial_share --record"
    table = results.Table(results.PUBLISHED, "serial-share", titles, conditions, command)
    for clients in (1, 16):
        for name, decoding in DECODINGS.items():
            steps = measure(engine, profiler, clients, decoding, arguments)
            share = statistics.median(sum(s[part] for part in PARTS) / s["seconds"] for s in steps)
            median = {key: statistics.median(s[key] for s in steps) for key in steps[0]}
            cells = [
                f"{pluralize(clients, 'client')}, {name}",
                f"{median['seconds'] * 1e3:.1f} ms",
                f"{share:.1%}",
            ]
            cells += [f"{median[part] * 1e6:,.0f} us" for part in PARTS]
            cells += [f"{median[key] / num_layers:.1f}" for key in ("regions", "barriers")]
            print("|", " | ".join(cells), "|", flush=True)
            if arguments.record:
                table.write_row(cells)


if __name__ == "__main__":
    main()
