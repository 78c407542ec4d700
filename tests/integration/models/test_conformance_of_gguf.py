"""Each family, as llama.cpp converts and quantizes it, against transformers and llama-server."""

import json
import random
from functools import cache, partial

import jsonschema
import numpy as np
import pytest
import torch

from berth.checkpoints.gguf_architectures import ARCHITECTURES
from berth.checkpoints.store import open_checkpoint
from berth.engines.builtin.draft_head import find_draft_head
from berth.inference.embedding import EmbeddingProcessor
from berth.inference.executors.factory import load_embedder
from berth.models.registry import unsupported_reason
from tests.integration.models.test_determinism import assert_batch_invariant
from tests.support import gguf_conversion as conversion
from tests.support.bare_llama import run_bare_server
from tests.support.draft_heads import compute_head_logprobs
from tests.support.engines import DEVICE, EXECUTORS, make_config
from tests.support.servers import run_server
from tests.support.variants import CONVERTED
from tests.support.variants.deepseek_v3 import write_unsplit_gguf

TOKEN_IDS = random.Random(0).choices(range(3, conversion.VOCAB_SIZE), k=150)
LENGTHS = range(1, len(TOKEN_IDS), 16)
QUANTIZED = [name for name, variant in CONVERTED.items() if variant.quantization]
COMPARABLE = [name for name, variant in CONVERTED.items() if not variant.llama_cpp_difference]
POOLING_MODES = {"bert": "cls", "xlm-roberta": "mean"}
# By default, llama.cpp rounds its KV cache and its attention to float16.
EXACT_FLAGS = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")


@pytest.fixture(scope="module")
def converted(request, llama_cpp_source, minilm, tmp_path_factory):
    """Gives a variant's float32 GGUF, and the transformers model that it was made from."""
    tests = [item for item in request.session.items if item.path == request.path]
    # With `-k`, only the variants that the chosen tests name are converted.
    chosen = {item.callspec.params["name"] if hasattr(item, "callspec") else "" for item in tests}
    root, models, flags = tmp_path_factory.mktemp("converted"), {}, {}
    for name in [*CONVERTED, *POOLING_MODES] if "" in chosen else chosen:
        if variant := CONVERTED.get(name):
            models[name] = conversion.write_decoder(root / name, variant)
        else:
            models[name] = conversion.write_encoder(root / name, name, POOLING_MODES[name], minilm)
        flags[root / name] = variant.converter_flags if variant else ()
    conversion.convert(llama_cpp_source, flags)
    for name in models.keys() & CONVERTED.keys():
        if edit := CONVERTED[name].edit_gguf:
            conversion.rewrite_tensors(conversion.find_converted(root / name), edit)
    return lambda name: (conversion.find_converted(root / name), models[name])


@pytest.fixture(scope="module")
def quantized(converted):
    return cache(
        lambda name: conversion.quantize(converted(name)[0], *CONVERTED[name].quantization.split())
    )


def compute_logprobs(path, precision="float32", kind="cpu"):
    return conversion.compute_logprobs(path, TOKEN_IDS, precision, kind)


def embed(path, texts, kind="cpu", precision="float32"):
    """Embed texts as the engine's route does. Return the vectors and the texts' token ids."""
    device = DEVICE if kind == "torch" else "cpu"
    config = make_config(path, executor=kind, device=device, precision=precision, max_model_len=128)
    processor, embedder = EmbeddingProcessor(config), load_embedder(config)
    token_ids = [processor.tokenize(text, 0, None) for text in texts]
    states = [np.array(embedder.hidden_states([ids])) for ids in token_ids]
    is_mean = processor.model_config.sentence.pooling_mode == "mean"
    vectors = [rows.mean(0) if is_mean else rows[0] for rows in states]
    return processor.stack_vectors(vectors, None), token_ids


def test_every_architecture_has_a_variant(converted):
    paths = (converted(name)[0] for name in (*CONVERTED, *POOLING_MODES))
    assert {open_checkpoint(path).shape.family for path in paths} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", CONVERTED)
def test_a_float32_conversion_matches_transformers(converted, name):
    path, model = converted(name)
    assert unsupported_reason(open_checkpoint(path)) is None
    expected = model(torch.tensor([TOKEN_IDS])).logits[0].log_softmax(-1)
    for kind in EXECUTORS:
        np.testing.assert_allclose(compute_logprobs(path, kind=kind), expected, atol=2e-4)


@pytest.mark.parametrize("name", COMPARABLE)
def test_a_float32_conversion_matches_llama_server(converted, name):
    path, _ = converted(name)
    (errors,) = conversion.compare_with_llama_server(
        path, TOKEN_IDS, LENGTHS, compute_logprobs(path), flags=EXACT_FLAGS
    )
    assert errors.max() < CONVERTED[name].tolerance


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_file_matches_llama_server(quantized, name):
    path, checkpoint = quantized(name), open_checkpoint(quantized(name))
    assert {stored.name for stored in checkpoint.stored_types} >= set(CONVERTED[name].types.split())
    exact, stored = compute_logprobs(path), compute_logprobs(path, "stored")
    np.testing.assert_allclose(compute_logprobs(path, kind="torch"), exact, atol=2e-4)
    has_experts = bool(checkpoint.config.get(f"{checkpoint.shape.family}.expert_count"))
    for errors in conversion.compare_with_llama_server(path, TOKEN_IDS, LENGTHS, exact, stored):
        # Both round activations to 8 bits, which can tip a router's choice at a few positions.
        assert np.median(errors) < 0.05 and (errors.max() < 0.3 or has_experts)
    if has_experts:
        decoded = conversion.quantize(path, "F32")  # With these weights, llama.cpp rounds nothing.
        (errors,) = conversion.compare_with_llama_server(
            decoded, TOKEN_IDS, LENGTHS, exact, flags=EXACT_FLAGS
        )
        assert errors.max() < CONVERTED[name].tolerance


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "glm4_moe_lite", "nemotron_h-mtp"])
def test_a_converted_draft_head_matches_the_one_in_safetensors(converted, tmp_path, name):
    path, model = converted(name)
    (tmp_path / "model.safetensors").symlink_to(path.with_name("model.safetensors"))
    model.config.save_pretrained(tmp_path)  # The converter needed changes to the config.
    assert find_draft_head(open_checkpoint(path))
    actual, expected = (compute_head_logprobs(each, TOKEN_IDS) for each in (path, tmp_path))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ["deepseek_v3"])
def test_an_older_file_with_one_kv_b_matrix_is_read_alike(converted, tmp_path, name):
    path, model = converted(name)
    older = write_unsplit_gguf(path, model, tmp_path / "older.gguf")
    np.testing.assert_array_equal(compute_logprobs(older), compute_logprobs(path))
    (errors,) = conversion.compare_with_llama_server(
        older, TOKEN_IDS, LENGTHS, compute_logprobs(older), flags=EXACT_FLAGS
    )
    assert errors.max() < CONVERTED[name].tolerance
    quantized = conversion.quantize(older, "Q8_0")
    errors = compute_logprobs(quantized, "stored") - compute_logprobs(path)
    assert np.median(np.abs(errors)) < 0.05


def test_shards_give_the_same_bits_as_one_file(quantized, tmp_path):
    path = quantized("llama3-rope")
    shards = conversion.split(path, tmp_path, max_tensors=8)
    assert len(shards) == 4
    np.testing.assert_array_equal(compute_logprobs(shards[-1]), compute_logprobs(path))


def test_a_q4_k_m_file_is_batch_invariant(quantized):
    assert_batch_invariant(quantized("llama"), "stored")


def test_a_q4_k_m_file_is_served_with_beams_schemas_and_tools(quantized):
    path, prompt = quantized("llama"), TOKEN_IDS[:20]
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "São Paulo"]}, "metric": {"type": "boolean"}},
        "required": ["city", "metric"],
        "additionalProperties": False,
    }
    json_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": schema}}
    chat = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 300}
    with run_server(path, "--name", "m", "--context", 1024, "--device", "cpu") as server:
        assert server.status()["models"][0]["engine"] == "builtin"
        search = {"num_beams": 4, "length_penalty": 0, "return_token_ids": True}
        beams = server.client.completions.create(
            model="m", prompt=prompt, max_tokens=6, n=4, extra_body=search
        ).choices
        create = partial(server.client.chat.completions.create, **chat, seed=0)
        answers = [
            create(response_format=json_format, extra_body={"num_beams": n}).choices[0].message
            for n in (1, 3)
        ]
        forced = {"type": "function", "function": {"name": "weather"}}
        (call,) = create(tools=[tool], tool_choice=forced).choices[0].message.tool_calls

    assert len({tuple(beam.token_ids) for beam in beams}) == 4
    for beam in beams:
        logprobs = conversion.compute_logprobs(path, prompt + beam.token_ids, "stored")
        steps = enumerate(beam.token_ids, len(prompt) - 1)
        assert beam.score == pytest.approx(sum(logprobs[step] for step in steps), abs=1e-3)
    assert call.function.name == "weather"
    for text in (*(answer.content for answer in answers), call.function.arguments):
        jsonschema.validate(json.loads(text), schema)


TEXTS = ["A short text.", "Another, which is a good deal longer than the first one was."]


@pytest.mark.parametrize("name", POOLING_MODES)
def test_an_embedding_model_matches_transformers(converted, name):
    path, model = converted(name)
    for kind in EXECUTORS:
        vectors, token_ids = embed(path, TEXTS, kind)
        for vector, ids in zip(vectors, token_ids, strict=True):
            states = model(torch.tensor([ids])).last_hidden_state[0]
            pooled = states.mean(0) if POOLING_MODES[name] == "mean" else states[0]
            np.testing.assert_allclose(vector, pooled / pooled.norm(), atol=1e-5)


@pytest.mark.parametrize("name", POOLING_MODES)
def test_a_quantized_embedding_model_matches_llama_server(converted, name):
    path = conversion.quantize(converted(name)[0], "Q4_1" if name == "bert" else "Q4_K_M")
    with run_bare_server(path, "--embeddings", "--fit", "off") as client:
        response = client.post("/v1/embeddings", json={"input": TEXTS}).json()
    vectors, token_ids = embed(path, TEXTS, precision="stored")
    assert sum(map(len, token_ids)) == response["usage"]["prompt_tokens"]
    expected = [item["embedding"] for item in response["data"]]
    assert (vectors * expected).sum(1).min() > 0.9995
