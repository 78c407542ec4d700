import json

import pytest

import berth
from berth.errors import InputError
from tests.support.shapes import write_config


@pytest.fixture
def plan(tmp_path):
    """Plans configs or paths, for a --hardware line or the content of a hardware file."""

    def make_plan(hardware, *models, **options):
        if isinstance(hardware, dict):
            (tmp_path / "hardware.json").write_text(json.dumps(hardware))
            hardware = tmp_path / "hardware.json"
        paths = [
            write_config(tmp_path / f"model{index}", model) if isinstance(model, dict) else model
            for index, model in enumerate(models)
        ]
        return berth.plan(*paths, hardware=hardware, **options)

    return make_plan


@pytest.fixture
def refusal(plan):
    """Takes the arguments of `plan`, and returns the error that it must raise."""

    def catch_error(*arguments, **options):
        with pytest.raises(InputError) as caught:
            plan(*arguments, **options)
        return caught.value

    return catch_error
