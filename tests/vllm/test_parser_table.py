"""Berth's table of vLLM's parsers, checked by running those parsers. No server is started.

The parsers are those of BERTH_TEST_VLLM. To check a newer release, which need not run on this
machine, unpack its wheel and name that folder in BERTH_TEST_VLLM_SOURCE.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from berth.engines.vllm.parsers import REASONING_PARSERS, TOOL_PARSERS
from berth.protocol.reasoning import REASONING_FORMATS
from berth.protocol.tool_calls.formats import TOOL_CALL_FORMATS
from tests.support.family_model import CLOCK, THOUGHT, TOOLS, WEATHER

CALL_FORMATS = {each.name: each for each in TOOL_CALL_FORMATS}
THOUGHT_FORMATS = {each.name: each for each in REASONING_FORMATS}
ANSWER = "It is sunny."
# The markers that real vocabularies have as one token. Tags with a name or key in them are not.
TOKEN = re.compile(r"<[^<>\s$=]+>|\[/?[A-Z_]+\]")
PLAIN_TAGS = re.compile(r"</.*(function|parameter|invoke)>")
# vLLM parses harmony with a library that downloads its vocabulary, which these tests cannot do.
NOT_RUN = {"harmony"}


def name_row(parser):
    return f"{parser.format}-{parser.name}-{'.'.join(map(str, parser.since))}"


def list_tokens(parser, markup):
    found = [token for token in TOKEN.findall(" ".join(markup)) if not PLAIN_TAGS.fullmatch(token)]
    return list(dict.fromkeys([*parser.tokens, *found]))


def write_thought(reasoning):
    header = reasoning.content_starts[0] if reasoning.content_starts else ""
    return f"{reasoning.start}{THOUGHT}{reasoning.end}{reasoning.separator}{header}{ANSWER}"


def build_cases():
    cases = {}
    for parser in TOOL_PARSERS:
        if parser.format not in NOT_RUN:
            cases[f"start {name_row(parser)}"] = {
                "tool_parser": parser.name,
                "tokens": parser.tokens,
            }
        if parser.format not in NOT_RUN and (call_format := CALL_FORMATS.get(parser.format)):
            cases[f"calls {name_row(parser)}"] = {
                "tool_parser": parser.name,
                "tokens": list_tokens(parser, call_format.markup),
                "tools": TOOLS,
                "text": call_format.write_calls([WEATHER, CLOCK]),
            }
    for parser in REASONING_PARSERS:
        case = {"reasoning_parser": parser.name, "tokens": parser.tokens}
        if parser.format not in NOT_RUN:
            cases[f"start thinking {name_row(parser)}"] = case
        if parser.format not in NOT_RUN and (reasoning := THOUGHT_FORMATS.get(parser.format)):
            tokens, text = list_tokens(parser, reasoning.markup), write_thought(reasoning)
            cases[f"thought {name_row(parser)}"] = case | {"tokens": tokens, "text": text}
    return cases


@pytest.fixture(scope="module")
def vllm(options, tmp_path_factory):
    """What `run_parsers.py` reports."""
    folder = tmp_path_factory.mktemp("parsers")
    (folder / "cases.json").write_text(json.dumps(build_cases()))
    python = Path(os.environ["BERTH_TEST_VLLM"]).with_name("python")
    command = [python, Path(__file__).with_name("run_parsers.py"), "cases.json", "report.json"]
    env = os.environ | {"PYTHONPATH": os.environ.get("BERTH_TEST_VLLM_SOURCE", "")}
    subprocess.run(command, cwd=folder, env=env, check=True)
    return json.loads((folder / "report.json").read_text())


def get_result(vllm, kind, parser):
    if not parser.is_in(tuple(vllm["version"])):
        pytest.skip("this release lacks the parser")
    if (key := f"{kind} {name_row(parser)}") not in vllm["cases"]:
        pytest.skip("the parser cannot run offline, or Berth does not define its format")
    return vllm["cases"][key]


def test_the_release_has_exactly_the_parsers_that_the_table_expects_of_it(vllm):
    for table, key in [(TOOL_PARSERS, "tool_parsers"), (REASONING_PARSERS, "reasoning_parsers")]:
        expected = {parser.name for parser in table if parser.is_in(tuple(vllm["version"]))}
        assert expected == {parser.name for parser in table} & set(vllm[key])


@pytest.mark.parametrize("parser", TOOL_PARSERS, ids=name_row)
def test_a_tool_parser_reads_the_calls_of_its_format(vllm, parser):
    calls = [list(WEATHER), list(CLOCK)]
    assert get_result(vllm, "calls", parser) == {"reasoning": "", "content": "", "calls": calls}


@pytest.mark.parametrize("parser", REASONING_PARSERS, ids=name_row)
def test_a_reasoning_parser_reads_the_thought_of_its_format(vllm, parser):
    expected = {"reasoning": THOUGHT, "content": ANSWER, "calls": []}
    assert get_result(vllm, "thought", parser) == expected


@pytest.mark.parametrize(
    ("kind", "parser"),
    [*(("start", p) for p in TOOL_PARSERS), *(("start thinking", p) for p in REASONING_PARSERS)],
    ids=lambda value: value if isinstance(value, str) else name_row(value),
)
def test_a_parser_needs_no_token_that_the_table_omits(vllm, kind, parser):
    assert get_result(vllm, kind, parser) == {}
