"""The docs agree with the code. `make docs` rewrites their generated parts."""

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
from berth.models.registry import MODEL_TYPES
from tests.support import generated_docs
from tests.support.servers import run_berth
from tests.support.shapes import QWEN3_5_9B, QWEN3_30B, write_config, write_dense_gguf
from tests.support.sparse_gguf import write_llama_gguf
from tests.support.speech import SENTENCES, encode_audio, normalize_words, synthesize_speech

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md")), *ROOT.glob("examples/*/*.md")]


def assert_is_current(page, current):
    if os.environ.get("BERTH_REWRITE_DOCS"):
        page.write_text(current)
    assert page.read_text() == current, f"{page.name} is out of date: run `make docs`"


def read_prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def run_python(*arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)


def test_example_plans_are_current(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path / "Qwen3-30B-A3B", QWEN3_30B)
    for gigabytes in (8, 60):
        write_dense_gguf(tmp_path / f"{gigabytes}GB.gguf", gigabytes)
    write_llama_gguf(tmp_path / "Llama-Q4_K.gguf")
    write_config(tmp_path / "Qwen3.5-9B", QWEN3_5_9B)

    def rerun(match):
        result = run_berth(*shlex.split(match[1]))
        output = (result.stdout + result.stderr).replace(str(tmp_path), "/models")
        output = output.replace(sys.executable, "python")
        return f"$ berth {match[1]}\n{output}```"

    page = DOCS / "guides/plan-examples.md"
    current, count = re.subn(r"(?s)\$ berth ([^\n]*)\n.*?```", rerun, page.read_text())
    assert count
    assert_is_current(page, current)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_generated_text_is_current(page):
    assert_is_current(page, generated_docs.fill_generated_blocks(page.read_text()))


@pytest.mark.parametrize("name", generated_docs.SCHEMAS)
def test_schemas_are_current(name):
    assert_is_current(DOCS / f"schemas/{name}.json", generated_docs.format_schema(name))


def test_every_link_has_a_target():
    def list_anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in list_anchors(path)):
                broken.append((page.name, target, anchor))
    assert broken == []


def test_the_index_lists_every_page():
    index = (DOCS / "README.md").read_text()
    assert [p for p in DOCS.glob("*/*.md") if f"({p.relative_to(DOCS)})" not in index] == []


def test_design_and_contributing_pages_name_only_real_code():
    files = [p for name in ("src", "csrc", "tests") for p in (ROOT / name).rglob("*.[chp]*")]
    source = "\n".join(p.read_text() for p in files if p.suffix in (".py", ".c", ".h"))
    words, missing = set(re.findall(r"\w+", source)), []
    for page in [*DOCS.glob("design/*.md"), *DOCS.glob("contributing/*.md")]:
        for name in re.findall(r"`([\w./]+)`", read_prose(page)):
            if name.endswith((".py", ".c", ".h")) and "NAME" not in name:
                exists = any(path.as_posix().endswith(f"/{name}") for path in files)
            else:
                exists = "/" in name or words.issuperset(re.findall(r"\w+", name))
            if not exists:
                missing.append((page.name, name))
    assert missing == []


def test_the_support_matrix_lists_every_model_type():
    matrix = (DOCS / "getting-started/support-matrix.md").read_text()
    assert [name for name in MODEL_TYPES if f"`{name}`" not in matrix] == []


def test_every_command_has_the_options_that_the_docs_give_it():
    commands = typer.main.get_command(app).commands
    lines = [line for page in PAGES for line in re.findall(r"(?m)^berth \w.*", page.read_text())]
    assert lines
    for line in lines:
        _, name, *words = shlex.split(line.partition(" -- ")[0].rstrip("\\"), comments=True)
        known = {word for p in commands[name].params for word in (*p.opts, *p.secondary_opts)}
        assert {word for word in words if re.fullmatch("--[a-z-]+", word)} <= known, line


def test_the_readme_program_gets_an_answer(server):
    (program,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    program = program.replace("http://127.0.0.1:8000", server.url).replace("360M", "135M")
    assert "river" in run_python("-c", program).lower()


def test_the_ranked_json_example_ranks_three_answers(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    lines = run_python(ROOT / "examples/clients/ranked_json.py").splitlines()
    scores, answers = zip(*(line.split(" ", 1) for line in lines), strict=True)
    assert len(scores) == 3 and sorted(scores, key=float, reverse=True) == list(scores)
    assert json.loads(answers[0])["capital"] == "Paris"


def test_the_triton_example_transcribes_at_both_widths(speech_server, tmp_path):
    (clip := tmp_path / "a.wav").write_bytes(
        encode_audio(synthesize_speech(SENTENCES[2]), codec="pcm_s16le")
    )
    script = ROOT / "examples/clients/triton_widths.py"
    transcripts = run_python(script, clip, speech_server.grpc_address).splitlines()
    assert list(map(normalize_words, transcripts)) == [normalize_words(SENTENCES[2])] * 2
