"""The engine in the test's own process."""

import os
from collections import defaultdict
from functools import partial

import numpy as np

from berth.checkpoints.config import read_config
from berth.inference.decoding.job import Job
from berth.inference.decoding.options import DecodingOptions
from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.executor import CpuExecutor
from berth.inference.executors.cpu.selection import select
from berth.inference.executors.torch.executor import TorchExecutor
from berth.inference.step import BLOCK_TOKENS, CacheKind, Step, Tables, blocks_for

DEVICE = os.environ.get("BERTH_TEST_DEVICE", "cpu")  # as PyTorch calls it
EXECUTORS = {"cpu": CpuExecutor, "torch": partial(TorchExecutor, device=DEVICE)}


def load_executor(folder, precision="float32", *, threads=2, blocks=512, kind="cpu"):
    sizes = {"context": 1024, "cache_blocks": blocks, "step_rows": 256, "threads": threads}
    return EXECUTORS[kind](folder, read_config(folder), precision=precision, **sizes)


def pack(weights, precision, group=0):
    return np.concatenate(list(packing.packed_pieces(weights, precision, group)))


def as_array(logits):
    return np.array(logits if isinstance(logits, np.ndarray) else logits.float().cpu().numpy())


def job(prompt, *, spell=lambda token, first: b"", salt=b"", **options):
    return Job(list(prompt), DecodingOptions(**options), spell, salt)


def run_jobs(engine, jobs):
    """Returns all the progress of each job."""
    for job_id, each in enumerate(jobs):
        engine.add(job_id, each)
    progress = defaultdict(list)
    while engine.busy:
        for item in engine.step():
            progress[item.job_id].append(item)
    return [progress[job_id] for job_id in range(len(jobs))]


def endings(progress):
    """Each choice's last update, in order."""
    updates = [update for item in progress for update in item.updates if update.finish_reason]
    return sorted(updates, key=lambda update: update.index)


def all_logits(executor, tokens, chunk=256):
    """Logits at every position of one sequence."""
    rows = []
    for start in range(0, len(tokens), chunk):
        positions = list(range(start, min(start + chunk, len(tokens))))
        zeros = [0] * len(positions)
        tables = Tables(positions, zeros, list(range(blocks_for(len(tokens)))))
        step = Step(dict.fromkeys(executor.cache_kinds, tables), tokens[start : start + chunk])
        step.positions, step.requests = positions, zeros
        step.output_rows = list(range(len(positions)))
        rows.append(as_array(executor.forward(step)))
    return np.concatenate(rows)


class TableExecutor:
    """Stands in for a model: keeps tokens in a paged cache, and gets logits from a function of
    the sequence that it reads back."""

    cache_kinds = (CacheKind(),)

    def __init__(self, logits_for):
        self._logits_for = logits_for
        self._blocks = defaultdict(lambda: [None] * BLOCK_TOKENS)

    def run(self, step, queries):
        tables = step.tables[CacheKind()]
        for source, target in zip(tables.copies[::2], tables.copies[1::2], strict=True):
            self._blocks[target] = self._blocks[source].copy()
        for slot, token in zip(tables.slots, step.tokens, strict=True):
            self._blocks[slot // BLOCK_TOKENS][slot % BLOCK_TOKENS] = token
        rows = []
        for output, _ in queries:
            row = step.output_rows[output]
            length = step.positions[row] + 1
            table = tables.block_ids[tables.starts[row] :][: blocks_for(length)]
            tokens = [token for block in table for token in self._blocks[block]][:length]
            rows.append(np.array(self._logits_for(tokens), np.float32))
        return select(_kernels.instruction_sets()[0], rows, [query for _, query in queries])
