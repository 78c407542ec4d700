"""Only `make test-gpu` collects this file."""

import pytest
import torch

import berth


def test_the_probes_find_what_pytorch_does():
    found = [device for device in berth.devices().devices if device.backend in ("cuda", "rocm")]
    cards = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    assert len(found) == len(cards) > 0
    sizes = sorted(device.memory_bytes for device in found)
    assert sizes == pytest.approx(sorted(card.total_memory for card in cards), rel=0.02)
    if torch.version.cuda:
        assert {d.uuid.partition("-")[2] for d in found} == {str(card.uuid) for card in cards}
        assert {d.architecture for d in found} == {f"sm_{c.major}{c.minor}" for c in cards}
