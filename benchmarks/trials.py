"""Finds the peer and the flags that are fastest for a workload, and remembers the trials."""

import contextlib
import json
import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import results, servers
from benchmarks.pairs import alternate_all
from benchmarks.workloads import Prompts, Workload

# A set-up this close to the best gets more runs, so that noise does not choose.
_RETRY_MARGIN = 1.4
_RETRY_SETUPS, _RETRY_RUNS = 3, 4
_LONG_TRIAL_SECONDS = 20  # A run this long averages out the drift, and is not repeated.


def find_fastest(
    setups: Sequence[servers.Setup],
    work: Workload,
    prompts: Prompts,
    record: Path,
    versions: object,
) -> int:
    """Returns a set-up's index. Trials are kept in `record`, and reused under equal conditions."""
    if len(setups) == 1:
        return 0
    key = repr((results.describe_cpu(), versions, work.sizes, setups))
    trials = json.loads(record.read_text()) if record.exists() else {}
    if key not in trials:
        trials[key] = _run_trials(setups, work, prompts)
        record.write_text(json.dumps(trials, indent=1))
    for setup, seconds in zip(setups, trials[key], strict=True):
        result = work.format_result(seconds) if seconds < math.inf else "failed"
        print(f"  trial: {setup.label}: {result}", file=sys.stderr)
    return trials[key].index(min(trials[key]))


def _run_trials(setups: Sequence[servers.Setup], work: Workload, prompts: Prompts) -> list[float]:
    def measure(setup: servers.Setup) -> float:
        try:
            with servers.run_server(setup) as server:
                # The first run also touches the server's buffers for the first time.
                return min(work.run(server.url, work.make_prompts(prompts)) for _ in range(2))
        except RuntimeError as error:
            print(f"  {setup.label} failed: {error}", file=sys.stderr)
            return math.inf

    best = [measure(setup) for setup in setups]
    names = [setup.label.partition(" `")[0] for setup in setups]
    working = {name for name, seconds in zip(names, best, strict=True) if seconds < math.inf}
    if missing := set(names) - working:  # A row must not claim a lead over a peer that never ran.
        raise RuntimeError(f"Every trial of {' and '.join(missing)} failed. Try other flags.")
    limit = min(best) * _RETRY_MARGIN if min(best) < _LONG_TRIAL_SECONDS else -math.inf
    close = sorted((seconds, index) for index, seconds in enumerate(best) if seconds <= limit)
    if len(close) > 1:
        indices = [index for _, index in close[:_RETRY_SETUPS]]
        batches = [work.make_prompts(prompts) for _ in range(_RETRY_RUNS)]
        with contextlib.ExitStack() as stack:
            urls = [stack.enter_context(servers.run_server(setups[i])).url for i in indices]
            times = alternate_all([partial(work.run, url) for url in urls], batches)
        for index, seconds in zip(indices, times, strict=True):
            best[index] = min(best[index], *seconds)
    return best
