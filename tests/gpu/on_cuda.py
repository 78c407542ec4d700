"""Tests that need a CUDA or ROCm GPU. Only `make test-gpu` collects this file."""

import pytest
import torch

import berth


def test_discovery_finds_the_same_gpus_as_pytorch():
    found = [device for device in berth.devices().devices if device.backend in ("cuda", "rocm")]
    gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    assert len(found) == len(gpus) > 0
    sizes = sorted(device.memory_bytes for device in found)
    assert sizes == pytest.approx(sorted(gpu.total_memory for gpu in gpus), rel=0.02)
    if torch.version.cuda:
        assert {d.uuid.partition("-")[2] for d in found} == {str(gpu.uuid) for gpu in gpus}
        assert {d.architecture for d in found} == {f"sm_{c.major}{c.minor}" for c in gpus}
