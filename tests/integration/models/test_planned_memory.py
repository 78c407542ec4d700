"""The plan's weights and pools, against the arrays that the CPU executor allocates for them."""

import sys
from dataclasses import replace

import pytest

from berth.checkpoints.store import open_checkpoint
from berth.engines.builtin.draft_head import find_draft_head
from berth.engines.builtin.weights import trace_sizes
from berth.inference.config import EngineConfig
from berth.inference.entrypoints.server import _parse_arguments
from berth.inference.executors.cpu import memory, weights
from berth.inference.executors.factory import load_executor
from berth.protocol.engine_limits import MAX_NUM_SEQS
from tests.support.adapters import CPU, estimate, make_config
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.draft_heads import ReferenceHead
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


@pytest.mark.parametrize(
    ("variant", "kv_precision"),
    [
        *((variant, None) for variant in RANDOM),
        *((variant, "int8") for variant in ("llama", "gpt_oss", "deepseek_v3", "qwen3_5")),
    ],
)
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


def plan_with_spare_memory(checkpoint, device=CPU, **options):
    config = make_config(precision="int8", **options)
    return estimate("builtin", checkpoint, [device], config, context=512, fill=True)


@pytest.mark.parametrize("variant", ["qwen3_5_moe", "glm4_moe_lite"])
def test_the_plan_counts_a_draft_head_unless_speculation_is_off(tmp_path, load, variant):
    checkpoint = open_checkpoint(ReferenceHead(tmp_path, variant).folder)
    plans = [plan_with_spare_memory(checkpoint, speculation=each) for each in ("off", None)]
    assert ["--draft-head" in plan.flags.words() for plan in plans] == [False, True]
    (packed_off, mapped_off), (packed_on, mapped_on) = (load(checkpoint, x.flags) for x in plans)
    off, on = (plan.device_memory[0] for plan in plans)
    own = find_draft_head(checkpoint).own
    num_unpacked = own.num_parameters - sum(spec.num_weights for spec in own.matrices)
    assert on.weights_bytes - off.weights_bytes == packed_on - packed_off + 4 * num_unpacked
    added_bytes = on.total_bytes - on.weights_bytes - (off.total_bytes - off.weights_bytes)
    assert added_bytes == pytest.approx(mapped_on - mapped_off, rel=0.1)


def test_a_draft_head_is_left_out_if_only_the_model_fits_or_its_tensors_are_absent(tmp_path):
    checkpoint = open_checkpoint(ReferenceHead(tmp_path, "qwen3_5").folder)
    least = estimate("builtin", checkpoint, [CPU], make_config(precision="int8"), context=512)
    assert "--draft-head" not in least.flags.words()
    # The planner sets room aside for the logits of every sequence.
    size_bytes = least.device_memory[0].total_bytes + 4 * 259 * MAX_NUM_SEQS
    tight = plan_with_spare_memory(checkpoint, replace(CPU, free_bytes=size_bytes))
    assert not tight.shortfall_bytes and "--draft-head" not in tight.flags.words()
    assert "draft head is not loaded" in tight.reasons[-1]

    edit_json(tmp_path / "config.json", mtp_num_hidden_layers=1)
    with edit_tensors(tmp_path) as tensors:
        for name in [name for name in tensors if name.startswith("mtp.layers")]:
            del tensors[name]
    plan = plan_with_spare_memory(open_checkpoint(tmp_path))
    assert "--draft-head" not in plan.flags.words()
