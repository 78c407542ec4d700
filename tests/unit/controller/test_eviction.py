from berth.controller.eviction import select_victims
from tests.support.virtual_time import run_in_virtual_time

GPU_OF = {"old": 0, "older": 1, "oldest": 0, "new": 1}
BY_LAST_USE = ["oldest", "older", "old", "new"]


def make_room_on_gpu_1(residents, candidates):
    async def place_beside(others):
        return "placed" if all(GPU_OF[other] != 1 for other in others) else None

    return run_in_virtual_time(select_victims(residents, candidates, place_beside))


def test_only_the_models_in_the_way_are_evicted():
    assert make_room_on_gpu_1(list(GPU_OF), BY_LAST_USE) == (["older", "new"], "placed")


def test_there_is_no_placement_if_a_model_in_the_way_cannot_be_evicted():
    assert make_room_on_gpu_1(list(GPU_OF), BY_LAST_USE[:3]) is None


def test_nothing_is_evicted_if_there_is_room():
    assert make_room_on_gpu_1(["old"], ["old"]) == ([], "placed")
