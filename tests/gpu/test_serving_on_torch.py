"""`berth serve` under PyTorch. `make test-gpu` runs these on a GPU, at full size."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from transformers import AutoModelForCausalLM

from tests.support import full_size
from tests.support.engines import DEVICE, as_array, compute_all_logits, load_executor
from tests.support.servers import run_server

ON_TORCH = ["--executor", "torch", "--replicas", 1, "--device", "cpu" if DEVICE == "cpu" else "gpu"]
# Each model's writer, its fast paths, and the tokens that the cache holds of a prompt of 2,500.
LANGUAGE_MODELS = {"llama": (full_size.write_llama, "Triton attention, graphs", 2496)}
if "BERTH_TEST_DEVICE" in os.environ:  # set by `make test-gpu`
    paths = "Triton attention, Triton recurrence, graphs"
    LANGUAGE_MODELS["hybrid"] = full_size.write_hybrid, paths, 2480


@pytest.fixture
def model_dir(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep 16 GB


def assert_fast_paths_are_used(server, paths="Triton attention, graphs"):
    """A fast path that fell back fails the test, although the server would still work."""
    paths = paths if DEVICE == "cuda" else ""
    assert f"PyTorch on {DEVICE}, {paths}" in server.log and "check at start-up" not in server.log


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_model_serves_beams_samples_and_cached_prompts(model_dir, name):
    write_model, paths, num_cached_tokens = LANGUAGE_MODELS[name]
    with run_server(write_model(model_dir), *ON_TORCH, "--context", 8192, wait=False) as server:
        server.wait_until_ready(600)
        assert_fast_paths_are_used(server, paths)

        def complete(width, length, **fields):
            fields |= {"num_beams": width, "ignore_eos": True, "min_tokens": 12}
            prompt = list(range(1000 * width, 1000 * width + length))
            create = server.client.completions.create
            return create(model=str(model_dir), prompt=prompt, max_tokens=12, extra_body=fields)

        cases = [(3, 20), (1, 2500), (5, 33), (8, 1), (1, 7)]
        with ThreadPoolExecutor() as pool:
            sampled = pool.submit(complete, 1, 9, temperature=1, top_p=0.9, logprobs=2, n=2)
            responses = list(pool.map(lambda each: complete(*each), cases))
        assert [response.usage.completion_tokens for response in responses] == [12] * len(cases)
        assert len({choice.text for choice in sampled.result().choices}) == 2
        assert complete(1, 2500).usage.prompt_tokens_details.cached_tokens == num_cached_tokens
        assert server.replicas()[0]["restarts"] == 0


def test_a_hybrids_prefill_and_decode_are_about_as_accurate_as_in_transformers(model_dir):
    full_size.write_hybrid(model_dir)
    token_ids = list(range(1000, 1090))

    def run_transformers(dtype):
        model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=dtype).to(DEVICE)
        with torch.no_grad():
            return as_array(model(torch.tensor([token_ids], device=DEVICE)).logits[0])

    exact, theirs = run_transformers(torch.float32), run_transformers(torch.bfloat16)
    executor = load_executor(model_dir, "bfloat16", kind="torch")
    for chunk in (70, 1):  # on a GPU, a step of one token replays a graph
        ours = compute_all_logits(executor, token_ids, chunk)
        assert np.abs(ours - exact).mean() < 1.25 * np.abs(theirs - exact).mean()


def test_whisper_serves_tritons_client_with_changing_beam_widths(model_dir):
    options = [*ON_TORCH, "--name", "whisper", "--grpc-port", 0]
    with run_server(full_size.write_whisper(model_dir), *options, wait=False) as server:
        server.wait_until_ready(600)
        assert_fast_paths_are_used(server)
        client = triton.InferenceServerClient("127.0.0.1:" + server.wait_for(r"on port (\d+)")[1])
        samples = np.random.default_rng(0).normal(0, 0.1, (1, 32000)).astype(np.float32)

        def transcribe(width):
            inputs = [
                triton.InferInput("WAV", samples.shape, "FP32").set_data_from_numpy(samples),
                triton.InferInput("NUM_BEAMS", [1, 1], "INT32").set_data_from_numpy(
                    np.int32([[width]])
                ),
            ]
            response = client.infer("whisper", inputs, parameters={"fallback": False})
            return response.as_numpy("TRANSCRIPTS")[0]

        first, greedy, again = map(transcribe, (3, 1, 3))
        assert first and greedy and first == again
