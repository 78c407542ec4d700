"""What a plan says about a checkpoint that brings its own Python code."""

import json

import pytest

import berth
from tests.support.plans import SMALL_LLAMA
from tests.support.shapes import write_config

FLAG = "--trust-remote-code"
MODEL_CODE = {"auto_map": {"AutoConfig": "a.Config", "AutoModelForCausalLM": "a.Model"}}
TOKENIZER_CODE = {"auto_map": {"AutoTokenizer": ["a.Tokenizer", None]}}


def list_messages(folder, **options):
    """Return the codes of the plan's reasons and warnings that name the flag."""
    plan = berth.plan(folder, **{"hardware": "8xH200", "context": 1024} | options)
    assert (FLAG in plan.models[0].replicas[0].command) == ("engine_args" in options)
    return [text.code for text in (*plan.warnings, *plan.models[0].reasons) if FLAG in text]


@pytest.mark.parametrize(
    ("config", "tokenizer_config", "has_tokenizer_file", "expected"),
    [
        ({}, {}, True, []),
        ({}, {"auto_map": {"AutoProcessor": "a.Processor"}}, False, []),
        (MODEL_CODE, {}, True, ["unused_remote_code"]),
        (MODEL_CODE | {"model_type": "novel"}, {}, True, ["needs_remote_code"]),
        ({}, TOKENIZER_CODE, True, ["unused_remote_code"]),
        (MODEL_CODE, TOKENIZER_CODE, False, ["needs_remote_code"]),
        ({}, {"auto_map": ["a.Tokenizer", None]}, False, ["needs_remote_code"]),
    ],
)
def test_the_plan_says_whether_the_code_is_needed_and_never_allows_it(
    tmp_path, config, tokenizer_config, has_tokenizer_file, expected
):
    write_config(tmp_path, SMALL_LLAMA | config)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    if has_tokenizer_file:
        (tmp_path / "tokenizer.json").write_text("{}")
    assert list_messages(tmp_path) == expected
    assert list_messages(tmp_path, engine_args=FLAG) == []


def test_the_builtin_engine_has_no_use_for_the_code(tmp_path):
    assert list_messages(write_config(tmp_path, SMALL_LLAMA | MODEL_CODE), engine="builtin") == []


@pytest.mark.reference_data
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Kimi-K2.5", ["needs_remote_code"]),
        ("Llama-3_3-Nemotron-Super-49B-v1", ["needs_remote_code"]),
        ("DeepSeek-V3", ["unused_remote_code"]),
        ("Qwen3-32B-AWQ", []),
    ],
)
def test_real_configs(reference_data, model, expected):
    assert list_messages(reference_data / "models" / model) == expected
