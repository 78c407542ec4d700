"""The engine in the test's own process."""

import os
from collections import defaultdict

import numpy as np

from berth.checkpoints.config import read_config
from berth.inference.core.request import EngineRequest
from berth.inference.executor_interface import (
    BLOCK_SIZE,
    ForwardBatch,
    KVCacheMetadata,
    KVCacheSpec,
    count_blocks,
)
from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.executor import CpuExecutor
from berth.inference.executors.cpu.sampler import sample_tokens
from berth.inference.sampling.params import SamplingParams

DEVICE = os.environ.get("BERTH_TEST_DEVICE", "cpu")  # as PyTorch calls it


def _load_torch_executor(*arguments, **options):
    from berth.inference.executors.torch.executor import TorchExecutor

    return TorchExecutor(*arguments, device=DEVICE, **options)


EXECUTORS = {"cpu": CpuExecutor, "torch": _load_torch_executor}


def load_executor(folder, precision="float32", *, threads=2, blocks=512, kind="cpu"):
    sizes = {"context": 1024, "cache_blocks": blocks, "step_rows": 256, "threads": threads}
    return EXECUTORS[kind](folder, read_config(folder), precision=precision, **sizes)


def pack(weights, precision, group=0):
    return np.concatenate(list(packing.packed_pieces(weights, precision, group)))


def as_array(logits):
    return np.array(logits if isinstance(logits, np.ndarray) else logits.float().cpu().numpy())


def make_request(prompt, *, spell=lambda token, first: b"", salt=b"", **options):
    return EngineRequest(list(prompt), SamplingParams(**options), spell, salt)


def run_requests(engine, jobs):
    """Returns all the progress of each job."""
    for job_id, each in enumerate(jobs):
        engine.add_request(job_id, each)
    progress = defaultdict(list)
    while engine.has_unfinished_requests:
        for item in engine.step():
            progress[item.request_id].append(item)
    return [progress[job_id] for job_id in range(len(jobs))]


def final_outputs(progress):
    """Each choice's last update, in order."""
    updates = [update for item in progress for update in item.outputs if update.finish_reason]
    return sorted(updates, key=lambda update: update.index)


def compute_all_logits(executor, tokens, chunk=256):
    """Logits at every position of one sequence."""
    rows = []
    for start in range(0, len(tokens), chunk):
        positions = list(range(start, min(start + chunk, len(tokens))))
        zeros = [0] * len(positions)
        tables = KVCacheMetadata(positions, zeros, list(range(count_blocks(len(tokens)))))
        step = ForwardBatch(
            dict.fromkeys(executor.kv_cache_specs, tables), tokens[start : start + chunk]
        )
        step.positions, step.request_starts = positions, zeros
        step.logits_indices = list(range(len(positions)))
        rows.append(as_array(executor.forward(step)))
    return np.concatenate(rows)


class TableExecutor:
    """Stands in for a model: keeps tokens in a paged cache, and gets logits from a function of
    the sequence that it reads back."""

    kv_cache_specs = (KVCacheSpec(),)

    def __init__(self, logits_for):
        self._logits_for = logits_for
        self._blocks = defaultdict(lambda: [None] * BLOCK_SIZE)

    def execute_model(self, step, queries):
        tables = step.kv_metadata[KVCacheSpec()]
        for source, target in zip(
            tables.blocks_to_copy[::2], tables.blocks_to_copy[1::2], strict=True
        ):
            self._blocks[target] = self._blocks[source].copy()
        for slot, token in zip(tables.slot_mapping, step.input_ids, strict=True):
            self._blocks[slot // BLOCK_SIZE][slot % BLOCK_SIZE] = token
        rows = []
        for output, _ in queries:
            row = step.logits_indices[output]
            length = step.positions[row] + 1
            table = tables.block_tables[tables.table_starts[row] :][: count_blocks(length)]
            tokens = [token for block in table for token in self._blocks[block]][:length]
            rows.append(np.array(self._logits_for(tokens), np.float32))
        return sample_tokens(_kernels.instruction_sets()[0], rows, [query for _, query in queries])
