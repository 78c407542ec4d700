import json

import pytest

import berth
from tests.support.shapes import write_config


@pytest.fixture
def plan(tmp_path):
    """Plans configs or GGUF files for a spec, or for the content of a hardware file."""

    def for_hardware(hardware, *models, **options):
        if isinstance(hardware, dict):
            (tmp_path / "hardware.json").write_text(json.dumps(hardware))
            hardware = tmp_path / "hardware.json"
        paths = [
            write_config(tmp_path / f"model{index}", model) if isinstance(model, dict) else model
            for index, model in enumerate(models)
        ]
        return berth.plan(*paths, hardware=hardware, **options)

    return for_hardware
