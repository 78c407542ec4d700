"""The plan's weights and pools, against the arrays that the CPU executor allocates for them."""

import sys

import pytest

from berth.checkpoints.store import open_checkpoint
from berth.engines.builtin.weights import trace_sizes
from berth.inference.config import EngineConfig
from berth.inference.entrypoints.server import _parse_arguments
from berth.inference.executors.cpu import memory, weights
from berth.inference.executors.factory import load_executor
from tests.support.adapters import CPU, estimate, make_config
from tests.support.variants import RANDOM


@pytest.fixture
def load(monkeypatch):
    """Loads a model with a plan's flags, and returns the bytes of its weights and other arrays."""
    map_anonymous, load_packed_arrays = memory.map_anonymous, weights.load_packed_arrays
    packed, mapped = [], []

    def record_weights(checkpoint, requests, precision):
        packed[:] = (request.size_bytes for request in set(requests))
        return load_packed_arrays(checkpoint, requests, precision)

    def record_array(size_bytes, advice):
        mapped.append(size_bytes)
        return map_anonymous(size_bytes, advice)

    def load_with_flags(checkpoint, flags):
        fixed = ["engine", "folder", "--convert-only", "--threads", "1", "--context", "512"]
        monkeypatch.setattr(sys, "argv", [*fixed, *flags.words()])
        settings = _parse_arguments()
        del settings["folder"], settings["port"], settings["convert_only"]
        mapped.clear()
        load_executor(EngineConfig(checkpoint, **settings))
        return sum(packed), sum(mapped)

    monkeypatch.setattr(weights, "load_packed_arrays", record_weights)
    monkeypatch.setattr(memory, "map_anonymous", record_array)
    return load_with_flags


@pytest.mark.parametrize("kv_precision", [None, "int8"])
@pytest.mark.parametrize("variant", RANDOM)
def test_the_plan_counts_every_byte_of_the_weights_and_pools(
    random_checkpoint, load, variant, kv_precision
):
    checkpoint = open_checkpoint(random_checkpoint(variant))
    config = make_config(precision="int8", kv_precision=kv_precision)
    plans = [
        estimate("builtin", checkpoint, [CPU], config, context=512, contexts=n) for n in (1, 9)
    ]
    (packed_bytes, few_bytes), (_, many_bytes) = (load(checkpoint, plan.flags) for plan in plans)
    few, many = (plan.device_memory[0] for plan in plans)
    # The activations are the same in both, so the difference is all in the pools.
    assert many.kv_bytes - few.kv_bytes == many_bytes - few_bytes > 0

    sizes = trace_sizes(checkpoint)
    num_unpacked = sizes.num_parameters - sum(spec.num_weights for spec in sizes.matrices)
    assert few.weights_bytes == packed_bytes + 4 * num_unpacked
