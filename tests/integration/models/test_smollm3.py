"""SmolLM3 beyond the checks that every family has: its defaults, and serving it."""

import json

import numpy as np
import pytest
import torch

import berth
from tests.support import checkpoints
from tests.support.engines import EXECUTORS, compute_all_logits, load_executor
from tests.support.servers import run_server

PROMPT = list(range(3, 90))


@pytest.mark.parametrize("kind", EXECUTORS)
@pytest.mark.parametrize("use_sliding_window", [False, True])
def test_a_config_that_relies_on_the_defaults_matches_transformers(
    tmp_path, kind, use_sliding_window
):
    settings = {"num_hidden_layers": 5, "num_attention_heads": 8, "num_key_value_heads": 4}
    settings |= {"use_sliding_window": use_sliding_window, "sliding_window": 21, "pad_token_id": 0}
    path = checkpoints.write_random(tmp_path, "smollm3", settings) / "config.json"
    config = json.loads(path.read_text())
    for key in ("no_rope_layers", "no_rope_layer_interval", "layer_types", "rope_parameters"):
        del config[key]
    del config["tie_word_embeddings"], config["num_key_value_heads"]
    path.write_text(json.dumps(config))
    with torch.no_grad():
        expected = checkpoints.load_reference(tmp_path)(torch.tensor([PROMPT])).logits[0]
    actual = compute_all_logits(load_executor(tmp_path, kind=kind), PROMPT)
    np.testing.assert_allclose(actual, expected, atol=5e-4)


def test_it_is_planned_on_the_built_in_engine_and_serves_transformers_tokens(random_checkpoint):
    folder = random_checkpoint("smollm3")
    assert berth.plan(folder, device="cpu").to_json()["models"][0]["engine"] == "builtin"
    generated = checkpoints.load_reference(folder).generate(
        torch.tensor([PROMPT]), max_new_tokens=12, min_new_tokens=12, do_sample=False
    )
    with run_server(
        folder, "--name", "smol3", "--device", "cpu", "--precision", "float32"
    ) as server:
        response = server.client.completions.create(
            model="smol3",
            prompt=PROMPT,
            max_tokens=12,
            temperature=0,
            extra_body={"min_tokens": 12, "return_token_ids": True},
        )
    assert response.choices[0].token_ids == generated[0, len(PROMPT) :].tolist()
