"""The output in the docs is real. BERTH_REWRITE_DOCS=1 brings it up to date."""

import os
import re
import shlex
from pathlib import Path

from berth.settings.options import OPTIONS, SERVICE_OPTIONS
from tests.support.servers import run_berth
from tests.support.shapes import QWEN3_30B, dense_gguf, write_config

DOCS = Path(__file__).parents[1] / "docs"


def test_the_placement_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path / "Qwen3-30B-A3B", QWEN3_30B)
    for gigabytes in (8, 60):
        dense_gguf(tmp_path / f"{gigabytes}GB.gguf", gigabytes)

    def rerun(match):
        result = run_berth(*shlex.split(match[1]))
        output = (result.stdout + result.stderr).replace(str(tmp_path), "/models")
        return f"$ berth {match[1]}\n{output}```"

    page = DOCS / "examples.md"
    current, count = re.subn(r"(?s)\$ berth ([^\n]*)\n.*?```", rerun, page.read_text())
    if os.environ.get("BERTH_REWRITE_DOCS"):
        page.write_text(current)
    assert count and page.read_text() == current


def test_every_option_is_described():
    page = (DOCS / "planning.md").read_text() + (DOCS / "serving.md").read_text()
    assert [
        option.name for option in OPTIONS + SERVICE_OPTIONS if f"`--{option.name}`" not in page
    ] == []
