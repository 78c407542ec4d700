"""The docs are held to the code. `make docs` rewrites the parts that come from it."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from berth.cli import app
from tests.support import references
from tests.support.servers import run_berth
from tests.support.shapes import QWEN3_30B, write_config, write_dense_gguf
from tests.support.speech import SENTENCES, encode_audio, normalize_words, synthesize_speech

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *DOCS.glob("*.md"), *ROOT.glob("examples/*/*.md")]


def assert_holds(page, current):
    if os.environ.get("BERTH_REWRITE_DOCS"):
        page.write_text(current)
    assert page.read_text() == current, f"{page.name} is out of date: run `make docs`"


def output_of(*arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)


def test_the_placement_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path / "Qwen3-30B-A3B", QWEN3_30B)
    for gigabytes in (8, 60):
        write_dense_gguf(tmp_path / f"{gigabytes}GB.gguf", gigabytes)

    def rerun(match):
        result = run_berth(*shlex.split(match[1]))
        output = (result.stdout + result.stderr).replace(str(tmp_path), "/models")
        return f"$ berth {match[1]}\n{output}```"

    page = DOCS / "examples.md"
    current, count = re.subn(r"(?s)\$ berth ([^\n]*)\n.*?```", rerun, page.read_text())
    assert count
    assert_holds(page, current)


@pytest.mark.parametrize("name", references.SECTIONS)
def test_the_references_are_current(name):
    start, end = "<!-- Written by `make docs`. -->\n", "<!-- End. -->\n"
    before, _, after = re.split(f"{start}|{end}", (DOCS / name).read_text())
    assert_holds(DOCS / name, f"{before}{start}\n{references.SECTIONS[name]()}\n{end}{after}")


@pytest.mark.parametrize("name", references.SCHEMAS)
def test_the_schemas_are_current(name):
    assert_holds(DOCS / name, references.SCHEMAS[name]())


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists() and (not anchor or anchor in anchors(path)), (page, target, anchor)
    assert [
        p.name for p in DOCS.glob("*.md") if f"(docs/{p.name})" not in PAGES[0].read_text()
    ] == []


def test_every_command_has_the_options_that_the_docs_give_it():
    commands = typer.main.get_command(app).commands
    lines = [line for page in PAGES for line in re.findall(r"(?m)^berth \w.*", page.read_text())]
    assert lines
    for line in lines:
        _, name, *words = shlex.split(line.partition(" -- ")[0].rstrip("\\"), comments=True)
        known = {word for p in commands[name].params for word in (*p.opts, *p.secondary_opts)}
        assert {word for word in words if re.fullmatch("--[a-z-]+", word)} <= known, line


def test_the_readmes_program(server):
    (program,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    program = program.replace("http://127.0.0.1:8000", server.url).replace("360M", "135M")
    assert "river" in output_of("-c", program).lower()


def test_the_example_of_beams(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    lines = output_of(ROOT / "examples/clients/ranked_json.py").splitlines()
    scores, answers = zip(*(line.split(" ", 1) for line in lines), strict=True)
    assert len(scores) == 3 and sorted(scores, key=float, reverse=True) == list(scores)
    assert json.loads(answers[0])["capital"] == "Paris"


def test_the_example_for_triton(speech_server, tmp_path):
    (clip := tmp_path / "a.wav").write_bytes(
        encode_audio(synthesize_speech(SENTENCES[2]), codec="pcm_s16le")
    )
    script = ROOT / "examples/clients/triton_widths.py"
    heard = output_of(script, clip, speech_server.grpc_address).splitlines()
    assert list(map(normalize_words, heard)) == [normalize_words(SENTENCES[2])] * 2
