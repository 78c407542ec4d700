import re

import pytest

from berth.errors import InputError
from tests.support.plans import GIB, card, flag, groups, host
from tests.support.shapes import write_dense_gguf


@pytest.fixture(params=[(0, 1), (1, 0)], ids=["iGPU first", "eGPU first"])
def strix(request):
    """The machine, and the ids of its iGPU and its eGPU."""
    apu, egpu = request.param
    cards = [
        card(apu, 124, "AMD Radeon 8060S Graphics", backend="rocm", integrated=True),
        card(egpu, 24, "AMD Radeon RX 7900 XTX", backend="rocm"),
    ]
    machine = {"cpu": host(124), "devices": sorted(cards, key=lambda each: each["id"])}
    return machine, f"rocm:{apu}", f"rocm:{egpu}"


@pytest.fixture
def model(tmp_path):
    return lambda gigabytes, **more: write_dense_gguf(
        tmp_path / f"{gigabytes}.gguf", gigabytes, **more
    )


def test_each_way_of_keeping_the_egpu_out(plan, model, strix):
    machine, apu, egpu = strix
    names = ["integrated", "8060s", apu, f"Rocm{apu[-1]}"]
    for options in [{"exclude_device": "discrete"}, *({"device": name} for name in names)]:
        placement = plan(machine, model(8), **options)
        assert groups(placement) == [[apu]] and "leaves it out" in placement.unused[egpu]
        replica = placement.models[0].replicas[0]
        assert (replica.env["HIP_VISIBLE_DEVICES"], flag(replica, "--device")) == (apu[-1], "ROCm0")
    by_vulkan = plan(machine, model(8), device=f"vulkan{apu[-1]}").models[0].replicas[0]
    assert flag(by_vulkan, "--device") == f"Vulkan{apu[-1]}"


def test_the_egpu_wins_unless_only_the_igpu_holds_it(plan, model, strix):
    machine, apu, egpu = strix
    assert groups(plan(machine, model(8))) == [[egpu]]
    assert groups(plan(machine, model(60))) == [[apu]]
    assert sorted(groups(plan(machine, model(130)))[0]) == ["rocm:0", "rocm:1"]


def test_the_igpu_and_the_host_have_one_memory(plan, model, strix):
    machine, apu, _ = strix
    machine["cpu"]["free_bytes"] = 50 * GIB
    with pytest.raises(InputError, match="does not fit"):
        plan(machine, model(60), device=apu)


def test_lemonades_device_list_is_one_replica(plan, model):
    options = {"llamacpp": "vulkan", "llamacpp_args": "-b 512 --temp 0.6", "ctx_size": 4096}
    placement = plan("3xRTX-3090", model(4), llamacpp_device="Vulkan2,Vulkan0", **options)
    (replica,) = placement.models[0].replicas
    given = [flag(replica, name) for name in ("--device", "-c", "-b", "--temp")]
    assert given == ["Vulkan2,Vulkan0", "4096", "512", "0.6"]
    assert len(groups(plan("3xRTX-3090", model(4), device="Vulkan2,Vulkan0", **options))) == 2


def test_layers_go_to_unlike_cards_by_their_room(plan, model):
    (replica,) = plan("RTX-3090+RTX-3080+RX-7800-XT", model(32)).models[0].replicas
    assert flag(replica, "--device") == "Vulkan0,Vulkan2"
    large, small = map(int, flag(replica, "-ts").split(","))
    assert large + small == 41 and large / small == pytest.approx(1.5, abs=0.2)


def test_slots_and_their_context(plan, model):
    def flags(**options):
        placement = plan("H100", model(4), **options)
        replica = placement.models[0].replicas[0]
        slots = flag(replica, "-np") if "-np" in replica.command else None
        return placement.models[0].context, flag(replica, "-c"), slots

    assert flags() == (32768, "32768", None)
    assert flags(concurrency=3) == (32768, "98304", "3")
    assert flags(engine_args="-np 4 -c 8192") == (2048, "8192", "4")
    assert flags(engine_args="-np 4 -kvu -c 8192") == (8192, "8192", "4")


def test_cache_types_and_windows(plan, model):
    def cache_gib(path, **options):
        return plan("H100", path, **options).models[0].replicas[0].memory.kv_bytes / GIB

    assert cache_gib(model(4)) == 5
    assert cache_gib(model(4), engine_args="-ctk q8_0 --cache-type-v q8_0") == 5 * 17 / 32
    sliding = model(5, family="gpt-oss", **{"attention.sliding_window": 128})
    assert cache_gib(sliding) == 2.5 + 2.5 / 32
    assert cache_gib(sliding, engine_args="--swa-full") == 5


@pytest.mark.parametrize(("more", "option"), [({}, "-ngl"), ({"expert_count": 8}, "--n-cpu-moe")])
def test_the_advice_to_keep_part_on_the_cpu_works(plan, model, more, option):
    with pytest.raises(InputError, match=r"quantised GGUF, of under 2\d\.\d GiB") as refusal:
        plan("RTX-4090", model(40, **more))
    flags, context = re.search(rf"'({option} \d+)' --context (\d+)", str(refusal.value)).groups()
    replica = (
        plan("RTX-4090", model(40, **more), engine_args=flags, context=context)
        .models[0]
        .replicas[0]
    )
    assert replica.host_bytes > 15 * GIB and replica.memory.total_bytes > 22 * GIB


def test_on_the_cpu_no_accelerator_is_visible(plan, model, strix):
    (replica,) = plan(strix[0], model(8), device="CPU").models[0].replicas
    assert flag(replica, "--device") == "none"
    for mask in ("CUDA", "HIP", "ROCR", "GGML_VK"):
        assert replica.env[f"{mask}_VISIBLE_DEVICES"] == ""
