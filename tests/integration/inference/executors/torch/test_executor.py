import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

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

JOBS = [
    make_request(range(5, 50), num_beams=3, choices=3, max_tokens=6),
    make_request(range(20), max_tokens=9, temperature=0),
    make_request([7], max_tokens=4, temperature=0.8, seed=1, choices=2),
]


def answers(executor, blocks=512, jobs=JOBS):
    engine = EngineCore(executor, blocks)
    found = [
        [list(end.tokens) for end in final_outputs(each)] for each in run_requests(engine, jobs)
    ]
    assert engine.scheduler.kv_cache.num_free_blocks == blocks
    return found


@pytest.fixture
def mixed(random_checkpoint):
    """It has full and sliding layers."""
    return random_checkpoint("qwen2")


@pytest.fixture
def kernels(monkeypatch):
    module = pytest.importorskip("berth.inference.executors.torch.triton_attention")
    monkeypatch.setattr(module, "_MOST_SPLITS", 1)
    return module


def frozen(executor, replayed):
    """Stands in for a CUDA graph: it keeps the tensors that it saw, and takes no new ones."""

    def capture(forward):
        batch = executor._ops.batch

        def replay():
            executor._ops.batch = batch
            replayed.append(len(batch.tokens))
            return forward()

        return replay

    return capture


def test_the_kernel_and_padded_replays_give_the_c_executors_tokens(mixed, kernels):
    executor, replayed = load_executor(mixed, kind="torch"), []
    assert executor.use_kernel() and executor.use_graphs(frozen(executor, replayed), (1, 8))
    replayed.clear()
    assert answers(executor) == answers(load_executor(mixed))
    assert set(replayed) == {1, 8}


def test_a_kernel_that_disagrees_is_not_used(mixed, kernels, monkeypatch, capsys):
    def skewed(_, out, *rest):
        attention.attend_lone_plainly(out, *rest)
        out *= 1.01

    monkeypatch.setattr(kernels, "attend_lone", skewed)
    executor = load_executor(mixed, kind="torch")
    assert not executor.use_kernel() and "plain attention" in executor.description
    assert "WARNING: Decoding runs without the Triton kernel" in capsys.readouterr().err
    assert answers(executor) == answers(load_executor(mixed))


def test_graphs_that_disagree_or_fail_are_not_used(mixed, kernels, capsys):
    def stale(forward):
        logits = forward()
        return lambda: logits

    def broken(forward):
        raise RuntimeError("operation not permitted when stream is capturing")

    executor = load_executor(mixed, kind="torch")
    assert not executor.use_graphs(stale, (1,)) and not executor.use_graphs(broken, (1,))
    assert capsys.readouterr().err.count("Decoding runs without CUDA graphs") == 2
    assert answers(executor) == answers(load_executor(mixed))


def test_preemption_and_attention_in_pieces_change_no_token(mixed, monkeypatch):
    jobs = [make_request(range(n, n + 70), num_beams=2, max_tokens=30) for n in range(4)]
    monkeypatch.setattr(attention, "_MOST_VALUES", 2000)
    expected = answers(load_executor(mixed), jobs=jobs)
    assert answers(load_executor(mixed, kind="torch", blocks=18), 18, jobs) == expected


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bits_are_as_close_to_float32_as_transformers_are(mixed, precision):
    tokens, model = list(range(200)), checkpoints.load_reference(mixed)
    exact = compute_all_logits(load_executor(mixed), tokens)
    rounded = type(model).from_pretrained(mixed, dtype=getattr(torch, precision))
    with torch.no_grad():
        theirs = rounded(torch.tensor([tokens])).logits[0].float().numpy()
    ours = compute_all_logits(load_executor(mixed, precision, kind="torch"), tokens, chunk=67)
    assert np.abs(ours - exact).mean() < 1.25 * np.abs(theirs - exact).mean()


def test_a_step_that_runs_out_of_memory_fails_only_its_own_requests(mixed, monkeypatch):
    executor = load_executor(mixed, kind="torch")
    engine = EngineCore(executor, 512, max_num_batched_tokens=4)  # so that the last job waits
    for number, each in enumerate([*JOBS[1:], JOBS[1]]):
        engine.add_request(number, each)
    with monkeypatch.context() as patch:
        patch.setattr(attention, "attend", lambda *_: torch.empty(2**50, device=DEVICE))
        failed = engine.step()
    assert [p.request_id for p in failed] == [0, 1]
    assert all(p.finished and "out of memory" in p.error for p in failed)
    progress = []
    while engine.has_unfinished_requests:
        progress += engine.step()
    assert [[list(final_outputs(progress)[0].tokens)]] == answers(
        load_executor(mixed), jobs=JOBS[1:2]
    )
    assert engine.scheduler.kv_cache.num_free_blocks == 512


@pytest.mark.parametrize(("value", "advice"), [(1e6, "beyond float16"), (np.nan, "NaN")])
def test_weights_that_the_type_cannot_hold(tmp_path, value, advice):
    path = checkpoints.write_random(tmp_path, "llama", {}, shard="1GB") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.norm.weight"][3] = value
    save_file(tensors, path)
    with pytest.raises(InputError, match=advice):
        load_executor(tmp_path, "float16", kind="torch")
