"""Helpers that run the built-in engine inside the test's own process."""

import os
from collections import defaultdict

import numpy as np

from berth.checkpoints.store import open_checkpoint
from berth.inference.config import EngineConfig
from berth.inference.core.request import EngineRequest
from berth.inference.executor_interface import (
    NO_STATE,
    ForwardBatch,
    KVCacheMetadata,
    KVCacheSpec,
    StateRun,
)
from berth.inference.executors import factory
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.sampler import sample_tokens
from berth.inference.sampling.params import SamplingParams
from berth.protocol.engine_limits import BLOCK_SIZE, count_blocks

DEVICE = os.environ.get("BERTH_TEST_DEVICE", "cpu")  # The device's name in PyTorch.
EXECUTORS = ("cpu", "torch")


def load_executor(folder, precision="float32", *, threads=None, blocks=512, kind="cpu", **others):
    threads = threads or (1 if kind == "torch" else 2)
    device = DEVICE if kind == "torch" else "cpu"
    settings = {"executor": kind, "device": device, "precision": precision, "threads": threads}
    sizes = {"max_model_len": 1024, "kv_cache_tokens": blocks * BLOCK_SIZE}
    return factory.load_executor(make_config(folder, **settings, **sizes | others))


def make_config(folder, **settings):
    sizes = {"precision": "float32", "max_model_len": 512, "kv_cache_tokens": 2048, "threads": 2}
    return EngineConfig(open_checkpoint(folder), **sizes | settings)


def as_array(logits):
    return np.array(logits if isinstance(logits, np.ndarray) else logits.float().cpu().numpy())


def make_request(prompt, *, detokenize=lambda token_id, is_first: b"", cache_salt=b"", **params):
    """Return a request for token ids. It has a fixed seed, and by default produces no text."""
    return EngineRequest(
        list(prompt), SamplingParams(**{"seed": 0} | params), detokenize, cache_salt
    )


def run_requests(engine, requests):
    """Run the requests together, and return the list of `RequestOutput`s of each, untimed."""
    for request_id, request in enumerate(requests):
        engine.add_request(request_id, request)
    outputs = defaultdict(list)
    while engine.has_unfinished_requests:
        for output in engine.step():
            outputs[output.request_id].append(output._replace(prefilled_at=0))
    return [outputs[request_id] for request_id in range(len(requests))]


def final_outputs(request_outputs):
    """Return the last `CompletionOutput` of each of a request's choices, in order."""
    finals = [each for output in request_outputs for each in output.outputs if each.finish_reason]
    return sorted(finals, key=lambda completion: completion.choice_index)


def compute_all_logits(executor, token_ids, chunk=256):
    """Return the logits at every position of one sequence, prefilled `chunk` tokens at a time."""
    rows, block_table = [], list(range(count_blocks(len(token_ids))))
    for start in range(0, len(token_ids), chunk):
        positions = list(range(start, min(start + chunk, len(token_ids))))
        zeros = [0] * len(positions)
        metadata = KVCacheMetadata(positions, zeros, block_table)
        batch = ForwardBatch(
            dict.fromkeys(executor.kv_cache_specs, metadata),
            input_ids=token_ids[start : start + chunk],
            positions=positions,
            request_start_per_token=zeros,
            logits_indices=list(range(len(positions))),
            state_runs=[StateRun(0, len(positions), 0 if start else NO_STATE, 0)],
        )
        rows.append(as_array(executor.forward(batch)))
    return np.concatenate(rows)


class SimulatedClock:
    """A clock for an engine, on which only the chosen executors' steps take time."""

    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds

    def charge(self, executor, step_seconds, row_seconds=0.0):
        """Make each of an executor's steps advance the clock, and return the executor."""
        execute_model = executor.execute_model

        def execute_and_charge(batch, sampling_rows):
            self.seconds += step_seconds + row_seconds * len(batch.input_ids)
            return execute_model(batch, sampling_rows)

        executor.execute_model = execute_and_charge
        return executor


class FakeExecutor:
    """An executor with no model, whose logits are `compute_logits(token_ids)`.

    It stores token ids in its paged cache, and reads each sequence back through its block table.
    A scheduling error therefore changes the output, as it would with a real model.
    """

    description = "a fake executor"
    kv_cache_specs = (KVCacheSpec(),)
    has_recurrent_state = False

    def __init__(self, compute_logits):
        self._compute_logits = compute_logits
        self._blocks = defaultdict(lambda: [None] * BLOCK_SIZE)

    def execute_model(self, batch, sampling_rows):
        metadata = batch.kv_metadata[KVCacheSpec()]
        copies = metadata.blocks_to_copy
        for source, target in zip(copies[::2], copies[1::2], strict=True):
            self._blocks[target] = self._blocks[source].copy()
        for slot, token_id in zip(metadata.slot_mapping, batch.input_ids, strict=True):
            self._blocks[slot // BLOCK_SIZE][slot % BLOCK_SIZE] = token_id
        rows = []
        for row, _ in sampling_rows:
            index = batch.logits_indices[row]
            length = batch.positions[index] + 1
            table = metadata.block_tables[metadata.table_starts[index] :][: count_blocks(length)]
            token_ids = [token_id for block in table for token_id in self._blocks[block]][:length]
            rows.append(np.array(self._compute_logits(token_ids), np.float32))
        return sample_tokens(
            _kernels.instruction_sets()[0], rows, [metadata for _, metadata in sampling_rows]
        )
