"""Plans for GGUF models on llama.cpp."""

import re

import pytest

from tests.support.plans import (
    GIB,
    describe_cpu,
    describe_gpu,
    flag_value,
    replica_devices,
)
from tests.support.shapes import write_dense_gguf


@pytest.fixture(params=[(0, 1), (1, 0)], ids=["iGPU first", "eGPU first"])
def strix_halo(request):
    """The machine, and the ids of its iGPU and its eGPU."""
    igpu, egpu = request.param
    gpus = [
        describe_gpu(igpu, 124, "AMD Radeon 8060S Graphics", backend="rocm", integrated=True),
        describe_gpu(egpu, 24, "AMD Radeon RX 7900 XTX", backend="rocm"),
    ]
    machine = {"cpu": describe_cpu(124), "devices": sorted(gpus, key=lambda each: each["id"])}
    return machine, f"rocm:{igpu}", f"rocm:{egpu}"


@pytest.fixture
def model(tmp_path):
    return lambda gigabytes, **more: write_dense_gguf(
        tmp_path / f"{gigabytes}.gguf", gigabytes, **more
    )


def test_every_selector_for_the_igpu_keeps_the_egpu_out(plan, model, strix_halo):
    machine, igpu, egpu = strix_halo
    names = ["integrated", "8060s", igpu, f"Rocm{igpu[-1]}"]
    for options in [{"exclude_device": "discrete"}, *({"device": name} for name in names)]:
        result = plan(machine, model(8), **options)
        assert replica_devices(result) == [[igpu]] and result.unused[egpu].code == "excluded"
        replica = result.models[0].replicas[0]
        assert (replica.env["HIP_VISIBLE_DEVICES"], flag_value(replica, "--device")) == (
            igpu[-1],
            "ROCm0",
        )
    by_vulkan = plan(machine, model(8), device=f"vulkan{igpu[-1]}").models[0].replicas[0]
    assert flag_value(by_vulkan, "--device") == f"Vulkan{igpu[-1]}"


def test_egpu_is_chosen_unless_only_the_igpu_holds_the_model(plan, model, strix_halo):
    machine, igpu, egpu = strix_halo
    assert replica_devices(plan(machine, model(8))) == [[egpu]]
    assert replica_devices(plan(machine, model(60))) == [[igpu]]
    assert sorted(replica_devices(plan(machine, model(130)))[0]) == ["rocm:0", "rocm:1"]


def test_igpu_is_limited_by_free_host_memory(refusal, model, strix_halo):
    machine, igpu, _ = strix_halo
    machine["cpu"]["free_bytes"] = 50 * GIB
    assert refusal(machine, model(60), device=igpu).code == "insufficient_memory"


def test_lemonades_device_list_is_one_replica(plan, model):
    options = {"llamacpp": "vulkan", "llamacpp_args": "-b 512 --temp 0.6", "ctx_size": 4096}
    result = plan("3xRTX-3090", model(4), llamacpp_device="Vulkan2,Vulkan0", **options)
    (replica,) = result.models[0].replicas
    given = [flag_value(replica, name) for name in ("--device", "-c", "-b", "--temp")]
    assert given == ["Vulkan2,Vulkan0", "4096", "512", "0.6"]
    assert (
        len(replica_devices(plan("3xRTX-3090", model(4), device="Vulkan2,Vulkan0", **options))) == 2
    )


def test_layers_are_divided_among_mixed_gpus_by_free_memory(plan, model):
    (replica,) = plan("RTX-3090+RTX-3080+RX-7800-XT", model(32)).models[0].replicas
    assert flag_value(replica, "--device") == "Vulkan0,Vulkan2"
    large, small = map(int, flag_value(replica, "-ts").split(","))
    assert large + small == 41 and large / small == pytest.approx(1.5, abs=0.2)


def test_context_flag_is_the_total_over_all_slots(plan, model):
    def flags(**options):
        result = plan("H100", model(4), **options)
        replica = result.models[0].replicas[0]
        slots = flag_value(replica, "-np") if "-np" in replica.command else None
        return result.models[0].context, flag_value(replica, "-c"), slots

    assert flags() == (32768, "32768", None)
    assert flags(concurrency=3) == (32768, "98304", "3")
    assert flags(engine_args="-np 4 -c 8192") == (2048, "8192", "4")
    assert flags(engine_args="-np 4 -kvu -c 8192") == (8192, "8192", "4")


def test_cache_types_and_sliding_windows_shrink_the_kv_cache(plan, model):
    def cache_gib(path, **options):
        return plan("H100", path, **options).models[0].replicas[0].memory.kv_bytes / GIB

    assert cache_gib(model(4)) == 5
    assert cache_gib(model(4), engine_args="-ctk q8_0 --cache-type-v q8_0") == 5 * 17 / 32
    sliding = model(5, family="gpt-oss", **{"attention.sliding_window": 128})
    assert cache_gib(sliding) == 2.5 + 2.5 / 32
    assert cache_gib(sliding, engine_args="--swa-full") == 5


@pytest.mark.parametrize(("more", "option"), [({}, "-ngl"), ({"expert_count": 8}, "--n-cpu-moe")])
def test_offloading_remedy_makes_the_model_fit(plan, refusal, model, more, option):
    remedies = {each.code: each for each in refusal("RTX-4090", model(40, **more)).remedies}
    assert re.search(r"2\d\.\d GiB", remedies["quantized_weights"])
    flags, context = re.search(rf"'({option} \d+)' --context (\d+)", remedies["offload"]).groups()
    replica = (
        plan("RTX-4090", model(40, **more), engine_args=flags, context=context)
        .models[0]
        .replicas[0]
    )
    assert replica.host_bytes > 15 * GIB and replica.memory.total_bytes > 22 * GIB


def test_on_the_cpu_no_accelerator_is_visible(plan, model, strix_halo):
    (replica,) = plan(strix_halo[0], model(8), device="CPU").models[0].replicas
    assert flag_value(replica, "--device") == "none"
    for mask in ("CUDA", "HIP", "ROCR", "GGML_VK"):
        assert replica.env[f"{mask}_VISIBLE_DEVICES"] == ""


def test_device_list_is_refused_with_replicas_or_without_a_common_build(refusal, model):
    options = {"llamacpp_device": "0,1"}
    assert refusal("2xRTX-3090", model(4), replicas=2, **options).code == "conflicting_options"
    mixed = {"devices": [describe_gpu(0, 24), describe_gpu(0, 24, "Apple M4", backend="metal")]}
    assert refusal(mixed, model(4), llamacpp_device="cuda:0,metal:0").code == "no_common_backend"
