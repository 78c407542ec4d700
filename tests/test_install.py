"""What a user installs. The tests' own packages hold some dependencies back, and hide others."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.servers import serving

PROJECT = Path(__file__).parent.parent


def test_a_plain_install_serves(smollm, tmp_path):
    leftovers = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    source = shutil.copytree(PROJECT, tmp_path / "source", ignore=leftovers)
    programs = tmp_path / "environment/bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    subprocess.run([programs / "pip", "install", "--quiet", "--no-compile", source], check=True)
    assert not list(programs.parent.glob("lib/*/site-packages/torch"))

    with serving(smollm, "--name", "smol", berth=[programs / "berth"]) as server:
        question = {"role": "user", "content": "What is the capital of France?"}
        answer = server.client.chat.completions.create(
            model="smol", messages=[question], max_tokens=16, extra_body={"num_beams": 3}
        )
    assert "Paris" in answer.choices[0].message.content
