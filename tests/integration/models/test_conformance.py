"""float32 against transformers, on both executors, and int8 against float32."""

import itertools
import json
import random
import warnings
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from berth.checkpoints.generation import read_generation_defaults
from berth.checkpoints.weight_reader import WeightReader
from berth.engines.builtin.adapter import FAMILIES
from berth.inference.core.engine import EngineCore
from berth.inference.text.chat_template import ChatTemplate
from berth.inference.text.tokenizer import Tokenizer
from tests.support import checkpoints
from tests.support.engines import (
    EXECUTORS,
    compute_all_logits,
    final_outputs,
    load_executor,
    make_request,
    run_requests,
)

WIDTHS, PENALTIES, MODES = (2, 3, 5, 8), (-1.0, 0.0, 1.0, 2.0), (False, True, "never")
SEARCHES = [(1, 1.0, False), *itertools.product(WIDTHS, PENALTIES, MODES)]
MARGIN = 1e-4


def reference_search(model, prompt, max_tokens, ends, width, penalty, mode, **extras):
    """Returns transformers' answers, their scores, and the narrowest margin that decided them."""
    margins, top_k = [np.inf], type(model)._get_top_k_continuations

    def watch(self, **arguments):
        sums, sequences, _ = result = top_k(self, **arguments)
        tokens = sequences[0, :, arguments["cur_len"]].tolist()
        going_on = [s for s, token in zip(sums[0], tokens, strict=True) if token not in ends]
        for ranked in (sums[0], going_on):
            if len(ranked) > width:
                margins.append(float(ranked[width - 1] - ranked[width]))
        return result

    if width > 1:
        extras |= {"length_penalty": penalty, "early_stopping": mode, "num_return_sequences": width}
    with mock.patch.object(type(model), "_get_top_k_continuations", watch):
        output = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=max_tokens,
            num_beams=width,
            do_sample=False,
            return_dict_in_generate=True,
            output_scores=True,
            **extras,
        )
    answers = []
    for row in output.sequences[:, len(prompt) :].tolist():
        length = next((i + 1 for i, token in enumerate(row) if token in ends), len(row))
        answers.append(row[:length])
    if width == 1:
        margins += [float(-step[0].topk(2).values.diff()) for step in output.scores]
        return answers, None, min(margins)
    return answers, output.sequences_scores.tolist(), min(margins)


def check_searches(folder, prompts, max_tokens, searches, *, options=None, extras=None):
    """All the searches run at once, in the same batches. Returns the lengths of the answers."""
    model = checkpoints.load_reference(folder)
    ends = frozenset(read_generation_defaults(folder).eos_token_id)
    cases = list(zip(itertools.cycle(prompts), searches))
    common = {"max_tokens": max_tokens, "stop_tokens": ends, **(options or {})}
    jobs = [
        make_request(prompt, num_beams=w, choices=w, length_penalty=p, early_stopping=m, **common)
        for prompt, (w, p, m) in cases
    ]
    results = [
        run_requests(EngineCore(load_executor(folder, kind=k), 512), jobs) for k in EXECUTORS
    ]
    lengths = set()
    for (prompt, search), *progresses in zip(cases, *results, strict=True):
        expected, scores, margin = reference_search(
            model, prompt, max_tokens, ends, *search, **(extras or {})
        )
        for kind, found in zip(EXECUTORS, map(final_outputs, progresses), strict=True):
            if margin < MARGIN and [list(end.tokens) for end in found] != expected:
                warnings.warn(f"{kind}: {search} parted at a margin of {margin}", stacklevel=1)
                continue
            assert [list(end.tokens) for end in found] == expected, (kind, search)
            if scores:
                assert [end.score for end in found] == pytest.approx(scores, rel=1e-4, abs=1e-4)
            lengths |= set(map(len, expected))
    return lengths


def random_prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(256) for _ in range(length)] for length in lengths]


def test_every_family_is_tested():
    assert {family for family, _ in checkpoints.VARIANTS.values()} == set(FAMILIES)


def check_logits(folder):
    (tokens,) = random_prompts(400)
    with torch.no_grad():
        expected = checkpoints.load_reference(folder)(torch.tensor([tokens])).logits[0]
    for kind in EXECUTORS:
        found = compute_all_logits(load_executor(folder, kind=kind), tokens)
        np.testing.assert_allclose(found, expected, atol=5e-4, err_msg=kind)


@pytest.mark.parametrize("variant", checkpoints.VARIANTS)
def test_logits(random_checkpoint, variant, instruction_set):
    check_logits(random_checkpoint(variant))


@pytest.mark.parametrize("saved", ["both, unequal", "both, equal", "head alone", "no prefix"])
def test_ways_of_saving_tied_embeddings(tmp_path, saved):
    path = checkpoints.write_random(tmp_path, "llama", {}, shard="1GB") / "model.safetensors"
    checkpoints.edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    tensors = load_file(path)
    if saved == "both, equal":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    elif saved == "head alone":
        del tensors["model.embed_tokens.weight"]
    elif saved == "no prefix":
        tensors = {
            n.removeprefix("model."): t for n, t in tensors.items() if n.startswith("model.")
        }
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    check_logits(tmp_path)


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
def test_older_configs_and_unsharded_files(tmp_path, rope, dtype):
    folder = checkpoints.write_random(tmp_path, "llama", {}, dtype=dtype, shard="1GB")
    rope = {"original_max_position_embeddings": 64, **rope}
    older = {"rope_parameters": None, "rope_scaling": rope, "rope_theta": 7000.0}
    checkpoints.edit_json(folder / "config.json", **older)
    check_logits(folder)


def test_the_trained_context_may_stand_outside_the_rope_settings(folder):
    rope = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 1e4}
    checkpoints.edit_json(
        folder / "config.json", rope_parameters=rope, original_max_position_embeddings=64
    )
    check_logits(folder)


def test_experts_whose_shares_are_not_normalised(tmp_path):
    settings = {"num_experts": 4, "num_experts_per_tok": 1, "decoder_sparse_step": 3}
    check_logits(checkpoints.write_random(tmp_path, "qwen3_moe", settings))


@pytest.mark.parametrize(("trained", "kind"), [(128, "longrope"), (2048, "su")])
def test_phi3s_long_and_short_factors(tmp_path, trained, kind):
    """Both the test's prompt and its context are beyond the first length, and within the second."""
    folder = checkpoints.write_random(tmp_path, *checkpoints.VARIANTS["phi3"])
    rope = {"type": kind, "short_factor": [1.0, 1.3, 2.0], "long_factor": [1.1, 7.0, 30.0]}
    rope["original_max_position_embeddings"] = trained
    lengths = {"max_position_embeddings": 8192, "original_max_position_embeddings": trained}
    checkpoints.edit_json(
        folder / "config.json", rope_parameters=None, rope_scaling=rope, **lengths
    )
    check_logits(folder)


def test_gemma3_as_it_is_published_with_a_vision_tower(random_checkpoint, tmp_path):
    alone = random_checkpoint("gemma3")
    text = json.loads((alone / "config.json").read_text())
    text = {k: v for k, v in text.items() if k not in ("rope_parameters", "layer_types")}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    tensors = {"vision_tower.weight": torch.ones(2)}
    for shard in alone.glob("*.safetensors"):
        tensors |= {f"language_model.{name}": each for name, each in load_file(shard).items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tokens,) = random_prompts(60)
    np.testing.assert_array_equal(
        *(compute_all_logits(load_executor(f), tokens) for f in (alone, tmp_path))
    )


@pytest.mark.parametrize("variant", checkpoints.VARIANTS)
def test_searches_on_random_checkpoints(random_checkpoint, variant):
    prompts = random_prompts(1, 16, 45, 150, 7)
    lengths = check_searches(random_checkpoint(variant), prompts, 24, SEARCHES)
    assert len(lengths) > 5, "answers should end at many lengths, or penalties decide nothing"


def test_searches_with_filters(random_checkpoint):
    options = {"min_tokens": 6, "repetition_penalty": 1.4, "logit_bias": {257: 2.0, 9: -3.0}}
    extras = {"min_new_tokens": 6, "repetition_penalty": 1.4}
    extras["sequence_bias"] = [[[257], 2.0], [[9], -3.0]]
    folder, prompts = random_checkpoint("llama"), random_prompts(30, 5)
    check_searches(folder, prompts, 20, SEARCHES[::4], options=options, extras=extras)


def test_searches_on_smollm(smollm):
    tokenizer, template = Tokenizer(smollm), ChatTemplate(smollm)
    questions = ["What is 2 + 2?", "Say hello in French.", "Name a fruit.", "Is ice cold?", "Hi!"]
    texts = [template.render([{"role": "user", "content": text}]) for text in questions]
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    lengths = check_searches(smollm, prompts, 16, [SEARCHES[0]] * 4 + SEARCHES)
    assert len(lengths) > 5


def test_rounding_stays_close_to_float32(larger_smollm, monkeypatch):
    """Q4_0 is given float32 for all but its weights, which is more than llama.cpp gives it."""
    prose = " ".join((Path(__file__).parents[2] / "support/prose.txt").read_text().split())
    tokens = Tokenizer(larger_smollm).encode(prose, add_special_tokens=False)[:512]
    assert len(tokens) == 512
    read = WeightReader.read

    def read_as_q4_0(self, name, *shape):
        weights = read(self, name, *shape).astype(np.float32)
        kind = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else "Q4_0"]
        return gguf.dequantize(gguf.quantize(weights, kind), kind) if shape[1:] else weights

    def logprobs(precision):
        logits = compute_all_logits(load_executor(larger_smollm, precision), tokens)
        return torch.tensor(logits).log_softmax(-1)

    monkeypatch.setenv("BERTH_WEIGHT_CACHE", "off")
    exact, *rounded = map(logprobs, ("float32", "int8", "int4"))
    monkeypatch.setattr(WeightReader, "read", read_as_q4_0)
    rounded.append(logprobs("float32"))
    int8, int4, q4_0 = (float((exact.exp() * (exact - each)).sum(-1).mean()) for each in rounded)
    print(f"KL divergence: int8 {int8:.5f}, int4 {int4:.4f}, Q4_0 {q4_0:.4f}")
    assert int8 <= 0.004 and int4 <= q4_0
