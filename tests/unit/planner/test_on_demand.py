"""Plans for models that are swapped in and out."""

import pytest

import berth
from berth.planner.on_demand import subtract_plans
from tests.support.plans import (
    GIB,
    replica_devices,
)
from tests.support.shapes import LLAMA_8B, write_config


@pytest.fixture
def deployment(tmp_path):
    def write(*more):
        folder = write_config(tmp_path / "model", LLAMA_8B)
        entries = [f"- {{source: {folder}, name: m{n}, {own}}}\n" for n, own in enumerate(more)]
        (tmp_path / "all.yaml").write_text("".join(["context: 8k\nmodels:\n", *entries]))
        return tmp_path / "all.yaml"

    return write


def test_models_that_fit_together_load_at_the_start(deployment):
    result = berth.plan(deployment("", ""), hardware="2xRTX-4090")
    assert [model["on_demand"] for model in result.to_json()["models"]] == [False, False]


def test_swapped_models_are_planned_beside_the_pinned_ones(deployment):
    result = berth.plan(deployment("pinned: true", "", ""), hardware="2xRTX-4090")
    assert [model.on_demand for model in result.models] == [False, True, True]
    assert [replica_devices(result, n) for n in range(3)] == [
        [["cuda:0"]],
        [["cuda:1"]],
        [["cuda:1"]],
    ]
    assert result.warnings[0].code == "models_swapped"
    assert result.models[1].reasons[0].code == "on_demand"


def test_model_that_does_not_fit_beside_the_pinned_ones_is_refused(refusal, deployment):
    error = refusal("RTX-4090", deployment("pinned: true", ""))
    assert error.code == "insufficient_memory" and "pinned models" in str(error)


def test_max_loaded_must_leave_room_for_an_unpinned_model(refusal, deployment):
    error = refusal("2xRTX-4090", deployment("pinned: true", ""), max_loaded=1)
    assert error.code == "max_loaded_too_low"


def test_on_demand_model_leaves_headroom(deployment):
    result = berth.plan(deployment("on_demand: true"), hardware="2xH100")
    left = subtract_plans(result.inventory, result.models).devices
    assert replica_devices(result) == [["cuda:0"]] and left[0].free_bytes > 40 * GIB
