import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import berth
from berth.checkpoints.bert import read_bert_config
from berth.errors import InputError
from berth.inference.executors.cpu.embedder import CpuEmbedder
from berth.inference.executors.torch.embedder import TorchEmbedder
from tests.support.engines import DEVICE
from tests.support.servers import fetch, run_server

PROSE = " ".join((Path(__file__).parents[3] / "support/prose.txt").read_text().split())
TEXTS = ["Hi", "  The cat sat.\n", "Größe, 東京 and 🙂", "", PROSE[:900], *PROSE.split(". ")]


@pytest.fixture(scope="module")
def embedder(minilm):
    with run_server(minilm, "--name", "mini") as running:
        yield running


@pytest.fixture(scope="module")
def reference(minilm):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(minilm), device="cpu")


def embed(server, texts, **fields):
    answer = server.client.embeddings.create(model="mini", input=texts, **fields)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return np.array([item.embedding for item in answer.data], np.float32)


def test_it_agrees_with_sentence_transformers(embedder, reference):
    found = embed(embedder, TEXTS)  # the client asks for base64
    cosines = (found * reference.encode(TEXTS)).sum(1)
    print(f"least cosine: {cosines.min():.5f}")
    assert cosines.min() > 0.99999
    np.testing.assert_array_equal(embed(embedder, TEXTS, encoding_format="float"), found)
    with ThreadPoolExecutor(8) as pool:
        alone = list(pool.map(lambda text: embed(embedder, text)[0], TEXTS))
    np.testing.assert_array_equal(alone, found)


def test_int8_is_close(minilm, reference):
    with run_server(minilm, "--name", "mini", "--precision", "int8") as server:
        assert (embed(server, TEXTS) * reference.encode(TEXTS)).sum(1).min() > 0.999


def test_long_texts_are_cut_only_if_asked(embedder, reference):
    status, body = fetch(f"{embedder.url}/v1/embeddings", {"input": ["a", PROSE]})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    (found,) = embed(embedder, PROSE, extra_body={"truncate_prompt_tokens": -1})
    assert found @ reference.encode(PROSE) > 0.999


def test_token_ids_dimensions_and_usage(embedder):
    (whole,), (short,) = embed(embedder, "hi"), embed(embedder, [[101, 7632, 102]], dimensions=64)
    np.testing.assert_allclose(short, whole[:64] / np.linalg.norm(whole[:64]), rtol=1e-5)
    _, body = fetch(f"{embedder.url}/api/v1/embeddings", {"input": ["hi", "hi there"]})
    assert (body["usage"], body["model"]) == ({"prompt_tokens": 7, "total_tokens": 7}, "mini")


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": [[99999]]}, "input"),
        ("embeddings", {"input": [3, "a"]}, "input"),
        ("embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
        ("embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("completions", {"prompt": "a"}, "model"),
    ],
)
def test_bad_input(embedder, route, body, param):
    status, answer = fetch(f"{embedder.url}/v1/{route}", body)
    assert (status, answer["error"]["param"]) == (400, param)


def test_a_language_model_gives_none(server):
    status, answer = fetch(f"{server.url}/v1/embeddings", {"input": "a"})
    assert status == 400 and "gives no embeddings" in answer["error"]["message"]


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_both_executors_match_transformers(tmp_path, family):
    from transformers import AutoConfig, AutoModelForMaskedLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 90, "hidden_size": 36, "intermediate_size": 50, "initializer_range": 0.3}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 100}
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model(family, **sizes)).eval()
    model.save_pretrained(tmp_path)
    texts = [torch.randint(2, 90, (length,)).tolist() for length in (1, 17, 98, 16)]
    with torch.no_grad():
        expected = torch.cat([model.base_model(torch.tensor([t]))[0][0] for t in texts])
    settings = {"config": read_bert_config(tmp_path), "precision": "float32", "threads": 2}
    for embedder in (
        CpuEmbedder(tmp_path, rows=256, **settings),
        TorchEmbedder(tmp_path, device=DEVICE, **settings),
    ):
        np.testing.assert_allclose(embedder.hidden_states(texts), expected, atol=2e-4)


def test_a_module_that_cannot_be_run_is_refused(minilm, tmp_path):
    folder = shutil.copytree(minilm, tmp_path / "model")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "models.Dense"}]))
    with pytest.raises(InputError, match="Normalize, Dense"):
        berth.plan(folder)
