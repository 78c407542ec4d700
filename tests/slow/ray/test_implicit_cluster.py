"""Runs the tests in cluster/, in a network of their own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]


CHECKS = """
import openai, ray
print(openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="-").models.list().data[0].id)
import os, subprocess, sys
joining = f"import ray; ray.init({ray.get_runtime_context().gcs_address!r})"
forged = os.environ | {"RAY_AUTH_TOKEN": "0" * 64}
command = [sys.executable, "-c", joining]
stranger = subprocess.run(command, env=forged, capture_output=True, text=True)
print("stranger:", stranger.returncode, "AuthenticationError" in stranger.stderr)
"""


def run_offline(*arguments):
    can_isolate = shutil.which("unshare") and shutil.which("ip")
    if not can_isolate or subprocess.run([TESTS / "offline", "true"]).returncode:
        pytest.skip("needs unshare, ip and user namespaces, to keep Ray off the network")
    command = [TESTS / "offline", sys.executable, *arguments]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.timeout(900)
def test_on_real_ray(smollm, whisper_tiny):
    run_offline("-m", "pytest", TESTS / "ray/cluster", "-q")


def test_with_no_cluster_the_docs_program_starts_one_that_needs_a_token(smollm):
    page = (TESTS.parent / "docs/from-ray-serve-llm.md").read_text()
    (program,) = re.findall(r"(?s)```python\n(.*?)```", page)
    assert {"small", "stranger: 1 True"} <= set(run_offline("-c", program + CHECKS).splitlines())
