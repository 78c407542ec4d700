"""The PyTorch executor's fast paths, their fallbacks, its 16-bit types and its memory errors."""

import numpy as np
import pytest
import torch

from berth.errors import InputError
from berth.inference.core.engine import EngineCore
from berth.inference.executors.torch import attention
from tests.support import checkpoints
from tests.support.engines import (
    DEVICE,
    compute_all_logits,
    final_outputs,
    load_executor,
    make_request,
    run_requests,
)

BEAM_SEARCH = make_request(range(5, 50), num_beams=3, n=3, max_tokens=6)
GREEDY = make_request(range(20), max_tokens=9, temperature=0)
SAMPLED = make_request([7], max_tokens=4, temperature=0.8, seed=1, n=2)


def generate(executor, requests=(BEAM_SEARCH, GREEDY, SAMPLED), num_blocks=512):
    """Return each request's choices as token ids, and check that no block is leaked."""
    engine = EngineCore(executor, num_blocks)
    results = run_requests(engine, requests)
    assert engine.scheduler.kv_cache.num_free_blocks == num_blocks
    return [[list(choice.token_ids) for choice in final_outputs(each)] for each in results]


@pytest.fixture
def model(random_checkpoint):
    """A checkpoint with both full and sliding-window layers."""
    return random_checkpoint("qwen2")


@pytest.fixture
def triton_attention(monkeypatch):
    module = pytest.importorskip("berth.inference.executors.torch.triton_attention")
    if DEVICE == "cpu":  # the interpreter takes milliseconds for each program
        monkeypatch.setattr(module, "_MAX_SPLITS", 1)
    return module


def make_fake_capture(executor, replayed_sizes):
    """Imitate a CUDA graph, which goes on reading the tensors that it was captured with."""

    def capture(forward):
        batch = executor._graph.batch

        def replay():
            executor._graph.batch = batch
            replayed_sizes.append(len(batch.input_ids))
            return forward()

        return replay

    return capture


def test_triton_and_padded_graphs_give_the_cpu_executors_tokens(model, triton_attention):
    executor, replayed_sizes = load_executor(model, kind="torch"), []
    assert executor.enable_triton_attention()
    assert executor.enable_graphs(make_fake_capture(executor, replayed_sizes), (1, 8))
    replayed_sizes.clear()
    assert generate(executor) == generate(load_executor(model))
    assert set(replayed_sizes) == {1, 8}


def test_a_hybrid_with_triton_and_padded_graphs_gives_the_cpu_executors_tokens(
    tmp_path, triton_attention
):
    settings = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    settings |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1}
    settings |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    model = checkpoints.write_random(tmp_path, "qwen3_5_text", settings)
    executor, replayed_sizes = load_executor(model, kind="torch"), []
    assert executor.enable_triton_attention() and executor.enable_triton_recurrence()
    assert executor.enable_graphs(make_fake_capture(executor, replayed_sizes), [5])
    replayed_sizes.clear()
    beam_search = make_request(range(5, 9), num_beams=3, n=3, max_tokens=4)
    requests = [beam_search, make_request([3, 4], max_tokens=5, temperature=0)]
    assert generate(executor, requests) == generate(load_executor(model), requests)
    assert replayed_sizes == [5] * 4


def test_a_kernel_that_disagrees_is_not_used(model, triton_attention, monkeypatch, caplog):
    def wrong_kernel(max_group_size, out, *arguments):
        attention.reference_decode_attention(out, *arguments)
        out *= 1.01

    monkeypatch.setattr(triton_attention, "decode_attention", wrong_kernel)
    executor = load_executor(model, kind="torch")
    assert not executor.enable_triton_attention() and "plain attention" in executor.description
    assert "without the Triton kernel" in caplog.text
    assert generate(executor) == generate(load_executor(model))


def test_graphs_that_disagree_or_fail_are_not_used(model, triton_attention, caplog):
    def capture_stale_output(forward):
        logits = forward()
        return lambda: logits

    def fail_to_capture(forward):
        raise RuntimeError("operation not permitted when stream is capturing")

    executor = load_executor(model, kind="torch")
    assert not executor.enable_graphs(capture_stale_output, (1,))
    assert not executor.enable_graphs(fail_to_capture, (1,))
    assert caplog.text.count("without CUDA graphs") == 2
    assert generate(executor) == generate(load_executor(model))


def test_preemption_and_attention_in_pieces_change_no_token(model, monkeypatch):
    requests = [make_request(range(n, n + 70), num_beams=2, max_tokens=30) for n in range(4)]
    monkeypatch.setattr(attention, "_MAX_TEMPORARY_VALUES", 2000)
    expected = generate(load_executor(model), requests)
    assert generate(load_executor(model, kind="torch", blocks=18), requests, 18) == expected


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bit_logits_are_about_as_accurate_as_in_transformers(model, precision):
    token_ids, reference = list(range(200)), checkpoints.load_reference(model)
    exact = compute_all_logits(load_executor(model), token_ids)
    rounded = type(reference).from_pretrained(model, dtype=getattr(torch, precision))
    with torch.no_grad():
        theirs = rounded(torch.tensor([token_ids])).logits[0].float().numpy()
    ours = compute_all_logits(load_executor(model, precision, kind="torch"), token_ids, chunk=67)
    assert np.abs(ours - exact).mean() < 1.25 * np.abs(theirs - exact).mean()


def test_a_step_that_runs_out_of_memory_fails_only_its_own_requests(model, monkeypatch):
    # The small token budget keeps the last request waiting.
    engine = EngineCore(load_executor(model, kind="torch"), 512, max_num_batched_tokens=4)
    for request_id, request in enumerate([GREEDY, SAMPLED, GREEDY]):
        engine.add_request(request_id, request)
    with monkeypatch.context() as patch:
        patch.setattr(attention, "paged_attention", lambda *_: torch.empty(2**50, device=DEVICE))
        failed = engine.step()
    assert [output.request_id for output in failed] == [0, 1]
    assert all(output.finished and "out of memory" in output.error for output in failed)
    outputs = []
    while engine.has_unfinished_requests:
        outputs += engine.step()
    (choice,) = final_outputs(outputs)
    assert [[list(choice.token_ids)]] == generate(load_executor(model), [GREEDY])
    assert engine.scheduler.kv_cache.num_free_blocks == 512


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
@pytest.mark.parametrize(
    ("kind", "precision", "value", "code"),
    [
        ("torch", "float16", 1e6, "precision_overflow"),
        ("torch", "float16", np.nan, "non_finite_weights"),
        ("cpu", "int8", np.inf, "non_finite_weights"),
    ],
)
def test_a_weight_that_the_precision_cannot_hold_is_refused(
    tmp_path, name, kind, precision, value, code
):
    checkpoints.write_random(tmp_path, "llama", {}, shard="1GB")
    with checkpoints.edit_tensors(tmp_path) as tensors:
        tensors[name][3] = value
    with pytest.raises(InputError) as caught:
        load_executor(tmp_path, precision, kind=kind)
    assert caught.value.code == code
