"""Against the logs of real vLLM starts, which are other people's and are kept elsewhere."""

import pytest

from benchmarks import vllm_memory

pytestmark = pytest.mark.reference_data


@pytest.fixture
def records(reference_data):
    return vllm_memory.read_records(reference_data / "vllm-starts")


def test_weights_and_cache_tokens(records):
    started = vllm_memory.comparable(records)
    weights, tokens = vllm_memory.mean_errors(map(vllm_memory.errors, started))
    assert len(started) > 25 and weights <= 1 and tokens <= 3


def test_no_start_that_failed_is_proposed(records):
    failed = [record for record in records if record["outcome"] in ("oom", "kv_too_small")]
    assert failed and all(map(vllm_memory.departures, failed))
