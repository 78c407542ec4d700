"""Holds the published accuracy of the vLLM estimates, against the logs of real starts.

The logs are other people's, and are kept outside the project.
"""

import tomllib
from pathlib import Path

import pytest

from benchmarks import vllm_memory

pytestmark = pytest.mark.reference_data
RESULTS = Path(vllm_memory.__file__).with_name("results.toml")  # The docs' tables come from this.


@pytest.fixture
def records(reference_data):
    return vllm_memory.read_records(reference_data / "vllm-starts")


@pytest.mark.parametrize(("row", "needs_logged_total"), [(0, True), (1, False)])
def test_the_mean_errors_are_the_published_ones(records, row, needs_logged_total):
    label, *published = tomllib.loads(RESULTS.read_text())["tables"]["vllm-memory"]["rows"][row]
    starts = vllm_memory.select_successful(records)
    starts = [start for start in starts if start["gpu_total_gib"] or not needs_logged_total]
    weights, kv_tokens, held_out_kv_tokens = vllm_memory.compute_mean_errors(starts)
    assert str(len(starts)) in label.replace(",", "").split()
    assert [f"{error:.2f}%" for error in (weights, kv_tokens, held_out_kv_tokens)] == published
    assert max(weights, kv_tokens) < 0.55  # The README says "about half a percent".


def test_the_default_plan_is_safer_than_each_start_that_failed(records):
    failed = vllm_memory.select_failed(records)
    assert len(failed) == 10
    assert [start["id"] for start in failed if not vllm_memory.list_safer_choices(start)] == []
