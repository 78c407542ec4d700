"""Runs the tests in cluster/, in a network of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.mark.alone
@pytest.mark.timeout(900)
def test_on_real_ray(smollm, whisper_tiny):
    can_isolate = shutil.which("unshare") and shutil.which("ip")
    if not can_isolate or subprocess.run([TESTS / "offline", "true"]).returncode:
        pytest.skip("needs unshare, ip and user namespaces, to keep Ray off the network")
    command = [TESTS / "offline", sys.executable, "-m", "pytest", TESTS / "ray/cluster", "-q"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
