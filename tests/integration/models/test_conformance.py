"""Each language model family against transformers, on both executors."""

import itertools
import os
import random
import warnings
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import torch

from berth.checkpoints.store import open_checkpoint
from berth.checkpoints.tensors import DenseTensor
from berth.inference.core.engine import EngineCore
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.loader import WeightLoader
from berth.inference.text.chat_template import ChatTemplate
from berth.models.registry import MODEL_TYPES, get_model_class
from tests.support import checkpoints
from tests.support.engines import (
    EXECUTORS,
    compute_all_logits,
    final_outputs,
    load_executor,
    make_request,
    run_requests,
)
from tests.support.variants import RANDOM

# Each search is a beam width, a length penalty and an early stopping mode.
GREEDY = (1, 1.0, False)
SEARCHES = [GREEDY, *itertools.product((2, 3, 5, 8), (-1.0, 0.0, 1.0, 2.0), (False, True, "never"))]
MIN_MARGIN = 1e-4  # a choice that is closer than this may go either way with rounding
PROSE_FILE = Path(checkpoints.__file__).with_name("prose.txt")


def random_prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(256) for _ in range(length)] for length in lengths]


def assert_logits_match_transformers(folder):
    (token_ids,) = random_prompts(400)
    with torch.no_grad():
        expected = checkpoints.load_reference(folder)(torch.tensor([token_ids])).logits[0]
    for kernels in (*_kernels.instruction_sets(), None):
        with mock.patch.dict(os.environ, {"BERTH_KERNELS": kernels} if kernels else {}):
            executor = load_executor(folder, kind="cpu" if kernels else "torch")
        actual = compute_all_logits(executor, token_ids)
        np.testing.assert_allclose(actual, expected, atol=5e-4, err_msg=kernels or "torch")


def search_with_transformers(model, prompt, max_tokens, eos_ids, search, **options):
    """Return the outputs, their scores, and the narrowest margin of any choice on the way."""
    width, length_penalty, early_stopping = search
    margins, top_k = [np.inf], type(model)._get_top_k_continuations

    def record_margins(self, **arguments):
        sums, sequences, _ = result = top_k(self, **arguments)
        tokens = sequences[0, :, arguments["cur_len"]].tolist()
        unfinished = [s for s, token in zip(sums[0], tokens, strict=True) if token not in eos_ids]
        for ranked in (sums[0], unfinished):
            if len(ranked) > width:
                margins.append(float(ranked[width - 1] - ranked[width]))
        return result

    if width > 1:
        options |= {"length_penalty": length_penalty, "early_stopping": early_stopping}
        options["num_return_sequences"] = width
    with mock.patch.object(type(model), "_get_top_k_continuations", record_margins):
        generated = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=max_tokens,
            num_beams=width,
            do_sample=False,
            return_dict_in_generate=True,
            output_scores=True,
            **options,
        )
    outputs = []
    for row in generated.sequences[:, len(prompt) :].tolist():
        length = next((i + 1 for i, token in enumerate(row) if token in eos_ids), len(row))
        outputs.append(row[:length])
    if width == 1:
        margins += [float(-step[0].topk(2).values.diff()) for step in generated.scores]
        return outputs, None, min(margins)
    return outputs, generated.sequences_scores.tolist(), min(margins)


def assert_searches_match_transformers(folder, prompts, max_tokens, searches, ours=(), theirs=()):
    """Run all the searches in the same batches. Return the set of their outputs' lengths.

    `ours` and `theirs` are further options, as Berth and transformers name them.
    """
    model = checkpoints.load_reference(folder)
    eos_ids = frozenset(open_checkpoint(folder).generation_defaults.eos_token_id)
    cases = list(zip(itertools.cycle(prompts), searches))
    common = {"max_tokens": max_tokens, "stop_token_ids": eos_ids, **dict(ours)}
    requests = [
        make_request(prompt, num_beams=n, n=n, length_penalty=p, early_stopping=mode, **common)
        for prompt, (n, p, mode) in cases
    ]
    results = {
        kind: run_requests(EngineCore(load_executor(folder, kind=kind), 512), requests)
        for kind in EXECUTORS
    }
    lengths = set()
    for index, (prompt, search) in enumerate(cases):
        expected, scores, margin = search_with_transformers(
            model, prompt, max_tokens, eos_ids, search, **dict(theirs)
        )
        for kind in EXECUTORS:
            choices = final_outputs(results[kind][index])
            actual = [list(choice.token_ids) for choice in choices]
            if margin < MIN_MARGIN and actual != expected:
                warnings.warn(f"{kind}: {search} diverged at a margin of {margin}", stacklevel=1)
                continue
            assert actual == expected, (kind, search)
            if scores:
                assert [c.score for c in choices] == pytest.approx(scores, rel=1e-4, abs=1e-4)
            lengths |= set(map(len, expected))
    return lengths


def test_every_language_model_class_has_a_variant():
    tested = {get_model_class(variant.model_type) for variant in RANDOM.values()}
    assert tested == {cls for cls in map(get_model_class, MODEL_TYPES) if cls.task == "text"}


@pytest.mark.parametrize("variant", RANDOM)
def test_logits_match_transformers(random_checkpoint, variant):
    assert_logits_match_transformers(random_checkpoint(variant))


@pytest.mark.parametrize("saved", ["both, unequal", "both, equal", "head alone", "no prefix"])
def test_tied_embeddings_load_however_they_were_saved(tmp_path, saved):
    checkpoints.write_random(tmp_path, "llama", {}, shard="1GB")
    checkpoints.edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    with checkpoints.edit_tensors(tmp_path) as tensors:
        if saved == "both, equal":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        elif saved == "head alone":
            del tensors["model.embed_tokens.weight"]
        elif saved == "no prefix":
            del tensors["lm_head.weight"]
            for name in list(tensors):
                tensors[name.removeprefix("model.")] = tensors.pop(name)
    assert_logits_match_transformers(tmp_path)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "yarn", "factor": 8.0, "attention_factor": 0.9, "truncate": False},
        {"type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.7, "beta_fast": 8},
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_transformers_4_configs_and_unsharded_files_match(tmp_path, rope, dtype):
    folder = checkpoints.write_random(tmp_path, "llama", {}, dtype=dtype, shard="1GB")
    rope = {"original_max_position_embeddings": 64, **rope}
    older = {"rope_parameters": None, "rope_scaling": rope, "rope_theta": 7000.0}
    checkpoints.edit_json(folder / "config.json", **older)
    assert_logits_match_transformers(folder)


def test_the_trained_length_is_read_from_outside_the_rope_section(folder):
    rope = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 1e4}
    checkpoints.edit_json(
        folder / "config.json", rope_parameters=rope, original_max_position_embeddings=64
    )
    assert_logits_match_transformers(folder)


def test_experts_without_renormalized_weights_match(tmp_path):
    settings = {"num_experts": 4, "num_experts_per_tok": 1, "decoder_sparse_step": 3}
    assert_logits_match_transformers(checkpoints.write_random(tmp_path, "qwen3_moe", settings))


@pytest.mark.parametrize(("trained_len", "rope_type"), [(128, "longrope"), (2048, "su")])
def test_phi3s_long_and_short_factors_match(tmp_path, trained_len, rope_type):
    """The prompt and max_model_len both exceed the first trained length, and not the second."""
    folder = checkpoints.write_random(tmp_path, "phi3", RANDOM["phi3"].settings)
    rope = {"type": rope_type, "short_factor": [1.0, 1.3, 2.0], "long_factor": [1.1, 7.0, 30.0]}
    rope["original_max_position_embeddings"] = trained_len
    lengths = {"max_position_embeddings": 8192, "original_max_position_embeddings": trained_len}
    checkpoints.edit_json(
        folder / "config.json", rope_parameters=None, rope_scaling=rope, **lengths
    )
    assert_logits_match_transformers(folder)


@pytest.mark.parametrize("variant", RANDOM)
def test_searches_match_on_random_checkpoints(random_checkpoint, variant):
    folder, theirs = random_checkpoint(variant), RANDOM[variant].generate_options
    prompts = random_prompts(300, 45, 16)  # The first is longer than a step's budget of tokens.
    searches = [GREEDY, (3, 1.0, False), (5, 1.0, False)]
    assert assert_searches_match_transformers(folder, prompts, 20, searches, (), theirs)
    if RANDOM[variant].is_thorough:
        prompts = random_prompts(1, 16, 45, 150, 7)
        lengths = assert_searches_match_transformers(folder, prompts, 24, SEARCHES, (), theirs)
        assert len(lengths) > 5, "Outputs should end at many lengths, or penalties decide nothing."


@pytest.mark.parametrize("variant", RANDOM)
def test_int8_and_int4_follow_float32(random_checkpoint, variant):
    """Random weights amplify rounding. A misplaced row or scale would leave no likeness at all."""
    folder, (token_ids,) = random_checkpoint(variant), random_prompts(100)
    executors = (load_executor(folder, precision) for precision in ("float32", "int8", "int4"))
    logits = np.stack([compute_all_logits(executor, token_ids) for executor in executors])
    exact, int8, int4 = logits / np.linalg.norm(logits, axis=2, keepdims=True)
    assert np.median((exact * int8).sum(1)) > 0.99 and np.median((exact * int4).sum(1)) > 0.7


def test_searches_match_with_penalties_and_biases(random_checkpoint):
    ours = {"min_tokens": 6, "repetition_penalty": 1.4, "logit_bias": {257: 2.0, 9: -3.0}}
    theirs = {"min_new_tokens": 6, "repetition_penalty": 1.4}
    theirs["sequence_bias"] = [[[257], 2.0], [[9], -3.0]]
    folder, prompts = random_checkpoint("llama"), random_prompts(30, 5)
    assert assert_searches_match_transformers(folder, prompts, 20, SEARCHES[::4], ours, theirs)


def test_searches_match_on_smollm2(smollm):
    checkpoint = open_checkpoint(smollm)
    template = ChatTemplate(checkpoint.chat_templates, checkpoint.special_tokens)
    questions = ["What is 2 + 2?", "Say hello in French.", "Name a fruit.", "Is ice cold?", "Hi!"]
    texts = [template.render([{"role": "user", "content": text}]) for text in questions]
    prompts = [e.ids for e in checkpoint.tokenizer().encode_batch(texts, add_special_tokens=False)]
    # The random checkpoints run every search. These have each pair of a width and a penalty.
    searches = [search for index, search in enumerate(SEARCHES[1:]) if index % 3 == index // 3 % 3]
    lengths = assert_searches_match_transformers(smollm, prompts, 16, [GREEDY] * 5 + searches)
    assert len(lengths) > 5


def test_int8_is_close_to_float32_and_int4_is_no_worse_than_q4_0(larger_smollm, monkeypatch):
    """Q4_0 gets float32 for everything but its weights, which is more than llama.cpp gives it."""
    prose = " ".join(PROSE_FILE.read_text().split())
    tokenizer = open_checkpoint(larger_smollm).tokenizer()
    token_ids = tokenizer.encode(prose, add_special_tokens=False).ids[:512]
    assert len(token_ids) == 512
    open_weight = WeightLoader.open_weight

    def read_as_q4_0(self, spec, expert=0):
        weight = open_weight(self, spec, expert).values().astype(np.float32)
        ggml_type = gguf.GGMLQuantizationType["Q8_0" if "embed" in spec.name else "Q4_0"]
        return DenseTensor(gguf.dequantize(gguf.quantize(weight, ggml_type), ggml_type))

    def compute_logprobs(precision):
        logits = compute_all_logits(load_executor(larger_smollm, precision), token_ids)
        return torch.tensor(logits).log_softmax(-1)

    monkeypatch.setenv("BERTH_WEIGHT_CACHE", "off")
    exact, *quantized = map(compute_logprobs, ("float32", "int8", "int4"))
    monkeypatch.setattr(WeightLoader, "open_weight", read_as_q4_0)
    quantized.append(compute_logprobs("float32"))
    int8, int4, q4_0 = (float((exact.exp() * (exact - each)).sum(-1).mean()) for each in quantized)
    print(f"KL divergence: int8 {int8:.5f}, int4 {int4:.4f}, Q4_0 {q4_0:.4f}")
    assert int8 <= 0.004 and int4 <= min(0.11, q4_0)
