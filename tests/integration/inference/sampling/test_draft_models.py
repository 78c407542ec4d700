"""A draft model leaves the output unchanged, for every kind of cache in either model."""

import itertools
import json
import pickle
from dataclasses import replace

import psutil
import pytest

import berth
from berth.checkpoints.drafts import check_draft_tokenizer
from berth.checkpoints.store import open_checkpoint
from berth.config.serve_config import read_serve_config
from berth.errors import InputError
from berth.inference.core.engine import MAX_SPECULATIVE_BATCH_TOKENS, EngineCore
from berth.inference.core.speculation.draft_model import DraftModelProposer
from berth.inference.executors.factory import load_executor
from berth.ray.placement import export_config, inspect_node
from tests.integration.inference.sampling.test_speculation_on_models import summarize
from tests.support import checkpoints
from tests.support.engines import make_config, make_request, run_requests
from tests.support.plans import MINILM, SMALL_LLAMA, describe_cpu, describe_gpu
from tests.support.servers import engine_url, fetch, run_server

# A large bias leaves random models few enough choices that they often agree.
BIAS = dict.fromkeys(range(1, 5), 20.0)
SETTINGS = [
    {"top_logprobs": 2},
    {"temperature": 0.7, "seed": 3, "frequency_penalty": 0.05},
    {"stream": True, "stop": ("abbba",), "detokenize": lambda i, _: b"ab"[i % 2 :][:1]},
]


def run_with_draft(target, draft, num_blocks, precision="int8"):
    config = make_config(target, precision="int8", threads=1)
    config = replace(config, draft=open_checkpoint(draft), draft_precision=precision)
    executor, proposer = load_executor(config), DraftModelProposer.from_config(config)
    requests = [
        make_request(range(5, 30 + 9 * index), max_tokens=40, logit_bias=BIAS, **settings)
        for index, settings in enumerate(SETTINGS)
    ]
    limit = MAX_SPECULATIVE_BATCH_TOKENS
    engine = EngineCore(
        executor, num_blocks, max_speculative_batch_tokens=limit, proposers=[proposer]
    )
    step, step_numbers = engine.step, itertools.count(1)

    def preempt_and_step():
        if next(step_numbers) % 7 == 0 and engine.scheduler.running:
            engine.scheduler.preempt_youngest()
        return step()

    engine.step = preempt_and_step
    # The second round finds its prompts in both prefix caches.
    rounds = [list(map(summarize, run_requests(engine, requests))) for _ in range(2)]
    plain = list(map(summarize, run_requests(EngineCore(executor, num_blocks), requests)))
    assert rounds == [plain, plain]
    for cache in proposer.cache.kv_cache.caches:
        assert cache.pool.num_free_blocks == cache.pool.num_blocks
    return engine.scheduler.make_stats()


@pytest.mark.parametrize(("target", "draft"), [("qwen3_5", "mistral"), ("mistral", "qwen3_5")])
def test_rejected_drafts_and_preemption_change_no_output(random_checkpoint, target, draft):
    stats = run_with_draft(random_checkpoint(target), random_checkpoint(draft), 7, "int4")
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert stats.num_preemptions


@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(random_checkpoint, variant, monkeypatch):
    """Any stale key or state in the draft's cache would show as a rejection."""
    lookup = "berth.inference.core.speculation.ngram_proposer.NgramProposer.propose"
    monkeypatch.setattr(lookup, lambda _, drafts: [None] * len(drafts))
    stats = run_with_draft(random_checkpoint(variant), random_checkpoint(variant), 128)
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 40


def test_a_server_loads_its_draft_on_demand_and_drafts_under_a_grammar(random_checkpoint, folder):
    schema = {"type": "array", "items": {"enum": ["north", "south", "nowhere"]}, "minItems": 9}
    body = {"prompt": "Directions:", "max_tokens": 60, "temperature": 0, "logprobs": 1}
    body["response_format"] = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": schema},
    }
    with run_server(random_checkpoint("qwen3"), "--draft", folder, "--on-demand") as server:
        (drafted,) = fetch(f"{server.url}/v1/completions", body)[1]["choices"]
        health = fetch(f"{engine_url(server.replicas()[0]['pid'])}/health")[1]
        # A request for several choices gets no drafts.
        plain, _ = fetch(f"{server.url}/v1/completions", body | {"n": 2})[1]["choices"]
        command = psutil.Process(server.replicas()[0]["pid"]).cmdline()
    assert drafted == plain and drafted["text"].startswith("[")
    assert health["draft_tokens"] and str(folder) in command


def test_a_tokenizer_with_other_ids_is_refused(random_checkpoint, folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"] = dict(zip(model["vocab"], reversed(model["vocab"].values()), strict=True))
    checkpoints.edit_json(folder / "tokenizer.json", model=model)
    with pytest.raises(InputError, match=r"has another tokenizer than .* ids differ"):
        check_draft_tokenizer(open_checkpoint(random_checkpoint("llama")), open_checkpoint(folder))


def test_a_ray_node_opens_a_draft_that_was_named_by_a_relative_path(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    exported = export_config(read_serve_config([str(folder)], (), {"draft": f"./{folder.name}"}))
    monkeypatch.chdir(folder)
    report = pickle.loads(pickle.dumps(inspect_node(exported)))
    assert [each.draft.path for each in report.checkpoints.values()] == [folder]


@pytest.fixture
def plan(tmp_path):
    """Plans a recipe that names its draft by a path relative to itself."""

    def make(draft_config, devices=(), **options):
        for name, config in {"large": SMALL_LLAMA, "small": draft_config}.items():
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "config.json").write_text(json.dumps(config))
        (recipe := tmp_path / "recipe.yaml").write_text("source: ./large\ndraft: ./small\n")
        machine = {"cpu": describe_cpu(32, 4), "devices": devices}
        (hardware := tmp_path / "hardware.json").write_text(json.dumps(machine))
        return berth.plan(str(recipe), hardware=str(hardware), **options)

    return make


TWO_LAYERS = SMALL_LLAMA | {"num_hidden_layers": 2}


def test_the_plan_counts_and_shows_the_draft_model(plan, tmp_path):
    options = {"engine": "builtin", "kv_tokens": 4096}
    drafted, off = plan(TWO_LAYERS, **options), plan(TWO_LAYERS, speculation="off", **options)
    ours, plain = (each.models[0].replicas[0] for each in (drafted, off))
    num_weights = 2 * 32000 * 2048 + 2 * 2048 * (3 * 8192 + 2 * 2048 + 2 * 512)
    added_bytes = ours.memory.weights_bytes - plain.memory.weights_bytes
    assert added_bytes == pytest.approx(num_weights, rel=0.07)
    assert ours.memory.kv_bytes - plain.memory.kv_bytes == 4096 * 2 * (2 * 512 * 2)
    assert ours.command[ours.command.index("--draft") + 1] == str(tmp_path / "small")
    assert "The draft model" in str(drafted)
    assert "--draft" not in plain.command and "does not use its draft model" in str(off)


def test_the_plan_warns_of_draft_options_that_cannot_help(plan, tmp_path):
    assert not plan(TWO_LAYERS).warnings
    (warning,) = plan(SMALL_LLAMA | {"num_hidden_layers": 40}).warnings
    assert "has more parameters than model 'recipe'" in warning
    hardware = str(tmp_path / "hardware.json")
    (warning,) = berth.plan(tmp_path / "large", hardware=hardware, draft_precision="int4").warnings
    assert "--draft-precision has no effect" in warning


def test_a_recipe_with_kv_precision_is_not_pointed_to_precision(tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("source: a/b\nKV-precision: int8\n")
    with pytest.raises(InputError, match=r"yaml:2: .* in a deployment file, or give --kv-prec"):
        berth.plan(recipe)


@pytest.mark.parametrize(
    ("draft_config", "options", "message"),
    [
        (TWO_LAYERS | {"vocab_size": 49152}, {}, "vocabulary of 49,152 tokens"),
        (MINILM, {}, "needs two text models"),
        (TWO_LAYERS, {"executor": "torch"}, "only on its CPU kernels"),
        (TWO_LAYERS, {"devices": [describe_gpu(0, 24)]}, "--speculative-config"),
    ],
)
def test_a_draft_that_cannot_be_used_is_refused(plan, draft_config, options, message):
    with pytest.raises(InputError, match=message):
        plan(draft_config, **options)
