"""An embedding model behind a real server, compared with sentence-transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import berth
from berth.errors import InputError
from tests.support.checkpoints import edit_json
from tests.support.servers import fetch, run_server

PROSE = " ".join((Path(__file__).parents[2] / "support/prose.txt").read_text().split())
TEXTS = ["Hi", "  The cat sat.\n", "Größe, 東京 and 🙂", "", PROSE[:900], *PROSE.split(". ")]


@pytest.fixture(scope="module")
def embedding_server(minilm):
    with run_server(minilm, "--name", "mini") as running:
        yield running


@pytest.fixture(scope="module")
def reference(minilm):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(minilm), device="cpu")


def embed(server, texts, **fields):
    response = server.client.embeddings.create(model="mini", input=texts, **fields)
    assert [item.index for item in response.data] == list(range(len(response.data)))
    return np.array([item.embedding for item in response.data], np.float32)


def test_embeddings_equal_sentence_transformers_alone_or_batched(embedding_server, reference):
    found = embed(embedding_server, TEXTS)  # The client asks for base64.
    cosines = (found * reference.encode(TEXTS)).sum(1)
    assert cosines.min() > 0.99999
    np.testing.assert_array_equal(embed(embedding_server, TEXTS, encoding_format="float"), found)
    with ThreadPoolExecutor(8) as pool:
        alone = list(pool.map(lambda text: embed(embedding_server, text)[0], TEXTS))
    np.testing.assert_array_equal(alone, found)


def test_int8_embeddings_are_close_to_the_reference(minilm, reference):
    with run_server(minilm, "--name", "mini", "--precision", "int8") as server:
        assert (embed(server, TEXTS) * reference.encode(TEXTS)).sum(1).min() > 0.999


def test_long_texts_are_truncated_only_on_request(embedding_server, reference):
    status, body = fetch(f"{embedding_server.url}/v1/embeddings", {"input": ["a", PROSE]})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    (found,) = embed(embedding_server, PROSE, extra_body={"truncate_prompt_tokens": -1})
    assert found @ reference.encode(PROSE) > 0.999


def test_token_ids_and_dimensions_are_accepted_and_usage_is_counted(embedding_server):
    (whole,), (short,) = (
        embed(embedding_server, "hi"),
        embed(embedding_server, [[101, 7632, 102]], dimensions=64),
    )
    np.testing.assert_allclose(short, whole[:64] / np.linalg.norm(whole[:64]), rtol=1e-5)
    _, body = fetch(f"{embedding_server.url}/api/v1/embeddings", {"input": ["hi", "hi there"]})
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
def test_invalid_input_is_refused_by_field(embedding_server, route, body, param):
    status, response = fetch(f"{embedding_server.url}/v1/{route}", body)
    assert (status, response["error"]["param"]) == (400, param)


def test_a_text_generation_model_refuses_to_embed(server):
    status, response = fetch(f"{server.url}/v1/embeddings", {"input": "a"})
    assert (status, response["error"]["param"]) == (400, "model")


def test_an_unsupported_sentence_transformers_module_is_refused(minilm, tmp_path):
    folder = shutil.copytree(minilm, tmp_path / "model")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "models.Dense"}]))
    with pytest.raises(InputError, match="Normalize, Dense"):
        berth.plan(folder)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_default_prompt_is_applied_as_sentence_transformers_does(
    minilm, tmp_path, include_prompt
):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(minilm, tmp_path / "model")
    prompts = {"query": "Find passages for: ", "document": "passage: "}
    edit_json(
        folder / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="query"
    )
    edit_json(folder / "1_Pooling/config.json", include_prompt=include_prompt)
    model, texts = SentenceTransformer(str(folder), device="cpu"), ["The cat sat.", PROSE]
    with run_server(folder, "--name", "mini", "--truncate-embeddings") as server:
        for name in (None, "document"):
            found = embed(server, texts, extra_body={"prompt_name": name})
            assert (found * model.encode(texts, prompt_name=name)).sum(1).min() > 0.9999
