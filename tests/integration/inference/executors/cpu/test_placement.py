"""Binds real threads and copies real weights, as if two of this machine's CPUs were two nodes."""

import logging
import os
import sys

import numpy as np
import psutil
import pytest

from berth.errors import InputError
from berth.inference.executors.cpu import placement
from berth.utils.cpu_topology import Core
from tests.support.engines import compute_all_logits, load_executor

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="It binds to two CPUs."
)


@pytest.fixture
def cpus(monkeypatch):
    two = sorted(os.sched_getaffinity(0))[:2]
    cores = [Core(False, node, cpu, (cpu,)) for node, cpu in enumerate(two)]
    monkeypatch.setattr(placement, "read_cores", lambda: cores)
    monkeypatch.setattr(placement, "read_node_cpus", lambda: {0: two[:1], 1: two[1:]})
    yield two
    monkeypatch.undo()
    placement.start_threads(1)


def list_bound_threads():
    masks = [os.sched_getaffinity(thread.id) for thread in psutil.Process().threads()]
    return [mask for mask in masks if len(mask) == 1]


def test_workers_are_bound_unless_placement_is_off(cpus, monkeypatch):
    placement.start_threads(2)
    assert list_bound_threads() == [{cpus[1]}]
    monkeypatch.setenv("BERTH_CPU_PLACEMENT", "off")
    placement.start_threads(2)
    assert list_bound_threads() == []
    monkeypatch.setenv("BERTH_CPU_PLACEMENT", "yes")
    with pytest.raises(InputError, match="auto or off"):
        placement.start_threads(2)


def test_interleaving_copies_every_byte(cpus):
    source = placement.map_anonymous(5 * 2**20 + 3, "MADV_NORMAL")
    source.write(np.random.default_rng(0).bytes(len(source)))
    placement.start_threads(2)
    copy = placement.place_weights(source)
    assert copy is not source and copy[:] == source[:]


@pytest.mark.parametrize("has_cache", [True, False])
def test_placed_weights_give_the_same_logits(
    cpus, random_checkpoint, monkeypatch, tmp_path, caplog, has_cache
):
    monkeypatch.setenv("BERTH_WEIGHT_CACHE", str(tmp_path) if has_cache else "off")
    folder = random_checkpoint("llama")
    expected = compute_all_logits(load_executor(folder, "int8", threads=1), [1, 2, 3])
    with caplog.at_level(logging.INFO, placement.logger.name):
        executor = load_executor(folder, "int8", threads=2)
    assert ("to 2 NUMA nodes" in caplog.text) == has_cache
    np.testing.assert_array_equal(compute_all_logits(executor, [1, 2, 3]), expected)
