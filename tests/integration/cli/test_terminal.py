"""`berth chat`, `berth bench` and completion."""

import json
import os
import subprocess
import sys
from pathlib import Path

from berth.client.load_test import RequestResult, summarize
from berth.utils.text import sanitize_text
from tests.support.servers import BERTH, run_berth


def chat(lines, *arguments, env=None):
    command = [*BERTH, "chat", "--max-tokens", "12", "--temperature", "0", *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, input=lines, env=environment, capture_output=True, text=True)


def test_chat_remembers_and_searches(server):
    lines = "My name is Ada.\n/beams 3\nWhat is my name?\n/beams\n/quit\nUnread\n"
    done = chat(lines, "--url", server.url)
    assert done.returncode == 0, done.stderr
    *_, answer, first, second, third = done.stdout.splitlines()
    assert "Ada" in answer and first.endswith(answer)
    ranked = [line.split()[:2] for line in (first, second, third)]
    assert [rank for rank, _ in ranked] == ["1", "2", "3"]
    assert float(ranked[0][1]) >= float(ranked[2][1])


def test_chat_goes_on_after_a_mistake(server):
    done = chat("/beams 900\n/model other\nHi\n/model\nHi\n", "--url", server.url)
    assert done.returncode == 2 and done.stdout.strip()
    assert "from 1 to 64" in done.stderr and "'other' is not served" in done.stderr


def test_chat_starts_a_model_that_is_not_served(server, folder):
    done = chat("Hi\n", folder, env={"BERTH_PORT": server.url.rpartition(":")[2]})
    assert done.returncode == 0 and "Loading" in done.stderr and done.stdout


def test_an_answer_cannot_steer_the_terminal():
    assert sanitize_text("a\x1b[2J\r\n\tb") == "a\\x1b[2J\\r\n\tb"


def test_bench(server):
    options = [f"{server.url}/v1", "--clients", 3, "--requests", 6, "--max-tokens", 5]
    done = run_berth("bench", *options, "--prompt-tokens", 20, "--completions", "--json")
    report = json.loads(done.stdout)
    counts = [report[key] for key in ("requests", "failed", "prompt_tokens", "output_tokens")]
    assert (done.returncode, counts) == (0, [6, 0, 120, 30])
    done = run_berth("bench", *options, "--prompt-tokens", 4, "--num-beams", "1,2,99")
    assert done.returncode == 1 and "2 x 400: num_beams" in done.stdout and "p99" in done.stdout
    assert run_berth("bench", server.url, "--model", "other").returncode == 2


def test_the_figures():
    outcomes = [
        RequestResult(n, [n / 10, n / 10 + 0.02], {"completion_tokens": 5}) for n in (1, 2, 3)
    ]
    report = summarize([*outcomes, RequestResult(9, error="lost")], 3)
    assert (report["output_tokens_per_second"], report["requests_per_second"]) == (5, 1)
    assert report["request_ms"] == {
        "mean": 2000,
        "p50": 2000,
        "p90": 2800,
        "p99": 2980,
        "max": 3000,
    }
    assert round(report["between_tokens_ms"]["p50"]) == 20 and report["errors"] == {"lost": 1}


def test_completion():
    def complete(*words):
        asked = {"COMP_WORDS": " ".join(["berth", *words]), "COMP_CWORD": str(len(words))}
        environment = os.environ | asked | {"_BERTH_COMPLETE": "complete_bash"}
        program = Path(sys.executable).with_name("berth")
        return subprocess.check_output([program], env=environment, text=True).split()

    assert complete("un") == ["unload"] and complete("serve", "--on-") == ["--on-demand"]
    assert complete("serve", "--engine", "v") == ["vllm"]
