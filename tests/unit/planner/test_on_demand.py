import pytest

import berth
from berth.errors import InputError
from berth.planner.on_demand import subtract_plans
from tests.support.plans import GIB, groups
from tests.support.shapes import LLAMA_8B, write_config


@pytest.fixture
def deployment(tmp_path):
    def write(*more):
        folder = write_config(tmp_path / "model", LLAMA_8B)
        entries = [f"- {{source: {folder}, name: m{n}, {own}}}\n" for n, own in enumerate(more)]
        (tmp_path / "all.yaml").write_text("".join(["context: 8k\nmodels:\n", *entries]))
        return tmp_path / "all.yaml"

    return write


def test_those_that_fit_together_load_at_the_start(deployment):
    placement = berth.plan(deployment("", ""), hardware="2xRTX-4090")
    assert [model["on_demand"] for model in placement.to_json()["models"]] == [False, False]


def test_the_rest_are_planned_beside_the_pinned(deployment):
    placement = berth.plan(deployment("pinned: true", "", ""), hardware="2xRTX-4090")
    assert [model.on_demand for model in placement.models] == [False, True, True]
    assert [groups(placement, n) for n in range(3)] == [[["cuda:0"]], [["cuda:1"]], [["cuda:1"]]]
    assert "take turns" in placement.warnings[0] and "loads on demand" in str(placement)
    with pytest.raises(InputError, match="the pinned models leave"):
        berth.plan(deployment("pinned: true", ""), hardware="RTX-4090")
    with pytest.raises(InputError, match="--max-loaded 1 is too few"):
        berth.plan(deployment("pinned: true", ""), hardware="2xRTX-4090", max_loaded=1)


def test_one_that_loads_on_demand_leaves_room(deployment):
    placement = berth.plan(deployment("on_demand: true"), hardware="2xH100")
    left = subtract_plans(placement.inventory, placement.models).devices
    assert groups(placement) == [["cuda:0"]] and left[0].free_bytes > 40 * GIB
