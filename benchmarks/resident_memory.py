"""The resident memory of a server, beside the size of its weights and KV cache."""

from collections.abc import Iterator

import psutil

from benchmarks import servers
from benchmarks.cases import SMOLLM_BATCH
from benchmarks.workloads import Prompts
from berth.checkpoints.store import open_checkpoint
from berth.models.registry import build_model_definition
from berth.models.tracing import compute_model_sizes

COLUMNS = ["Resident memory of all processes", "Berth", "Weights + KV cache in use + 300 MB"]
_ALLOWANCE_BYTES = 300e6


def measure(contenders: servers.Contenders) -> Iterator[list[str]]:
    sizes = compute_model_sizes(build_model_definition(open_checkpoint(contenders.model)))
    weights_bytes = sizes.num_parameters  # their int8 scales count against the allowance
    # Each token has a key and a value, in float16.
    token_bytes = sum(2 * 2 * cache.num_kv_heads * cache.head_size for cache in sizes.kv_caches)
    work = SMOLLM_BATCH
    cache_bytes = work.clients * (work.prompt_tokens + work.new_tokens) * token_bytes

    def make_row(when: str, pid: int, in_use_bytes: int) -> list[str]:
        root = psutil.Process(pid)
        resident = sum(p.memory_info().rss for p in [root, *root.children(recursive=True)])
        limit = weights_bytes + in_use_bytes + _ALLOWANCE_BYTES
        return [when, f"{resident / 1e6:.0f} MB", f"{limit / 1e6:.0f} MB"]

    with servers.run_server(contenders.berth()) as berth:
        yield make_row("Once loaded", berth.pid, 0)
        work.run(berth.url, work.make_prompts(Prompts(contenders.model)))
        yield make_row(f"After the {work.clients} clients", berth.pid, cache_bytes)
