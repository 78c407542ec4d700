"""The Triton kernels compile for real GPUs, which the interpreter alone does not show."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.engines import DEVICE

MAX_SHARED_BYTES = {"sm_86": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}


def test_the_kernels_compile_for_real_gpus_within_their_shared_memory(tmp_path):
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.slow.inference.executors.torch.compile_kernels"]
    command += [] if DEVICE == "cpu" else ["--all"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = list(map(json.loads, result.stdout.splitlines()))
    names = {"partial_attention", "merge_partials", "convolve", "scan"}
    assert {name for _, name, _, _ in kernels} == names
    for case, name, target, shared_bytes in kernels:
        assert shared_bytes <= MAX_SHARED_BYTES[target], (case, name, target)
