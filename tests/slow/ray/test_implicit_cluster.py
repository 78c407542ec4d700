"""`build_openai_app` on a machine where no Ray cluster is running."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

MIGRATION_GUIDE = Path(__file__).parents[3] / "docs/migrating/ray-serve-llm.md"

CHECKS = """
import openai, ray
print(openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="-").models.list().data[0].id)
import os, subprocess, sys
connect = f"import ray; ray.init({ray.get_runtime_context().gcs_address!r})"
environ = os.environ | {"RAY_AUTH_TOKEN": "0" * 64}
result = subprocess.run([sys.executable, "-c", connect], env=environ, capture_output=True, text=True)
print("wrong token:", result.returncode, "AuthenticationError" in result.stderr)
"""  # noqa: E501


def test_the_guides_program_starts_a_cluster_that_requires_a_token(smollm):
    (program,) = re.findall(r"(?s)```python\n(.*?)```", MIGRATION_GUIDE.read_text())
    # Ray keeps the address of the latest cluster in this folder, and its sockets need a short path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environ = os.environ | {"RAY_TMPDIR": folder}
        command = [sys.executable, "-c", program + CHECKS]
        result = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {"small", "wrong token: 1 True"} <= set(result.stdout.splitlines())
