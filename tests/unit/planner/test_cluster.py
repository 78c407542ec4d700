"""Plans for Ray clusters, made from described nodes. Ray itself is not used."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.config.documents import document_from_python
from berth.config.serve_config import read_serve_config
from berth.controller.prepare import resolve_checkpoint
from berth.engines.discovery import assume_installs
from berth.errors import InputError
from berth.hardware.hardware_file import load_hardware
from berth.ray.placement import (
    NodeReport,
    RayNode,
    config_for_replica,
    place_on_cluster,
    place_replica,
)
from tests.support.plans import GIB, SMALL_LLAMA, flag_value, parallel_configs
from tests.support.shapes import QWEN3_30B, write_config


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return str(write_config(tmp_path_factory.mktemp("small"), SMALL_LLAMA))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return str(write_config(tmp_path_factory.mktemp("large"), QWEN3_30B))


def node(cpus, gpus=0, gpu_type=None, gib=256):
    """Returns a node's Ray resources, inventory and engine installs."""
    inventory, installs = assume_installs(
        load_hardware(f"{f'{gpus}x{gpu_type}+' if gpus else ''}{cpus or 1} cores+{gib}GB RAM")
    )
    installs = [
        install
        for install in installs
        if install.engine == "builtin" or install.backends == ("cuda",)
    ]
    resources = {"CPU": cpus, "GPU": gpus, "memory": gib * GIB}
    return (
        resources | ({f"accelerator_type:{gpu_type}": 1} if gpu_type else {}),
        inventory,
        tuple(installs),
    )


def configure_and_plan(models, nodes, **options):
    config = read_serve_config([document_from_python({"models": models}, "file")], (), options)
    checkpoints = {recipe.names[0]: resolve_checkpoint(recipe) for recipe in config.recipes}
    reports = [
        (
            RayNode(f"id{n}", f"n{n}", resources, n == 0),
            NodeReport(inventory, installs, checkpoints),
        )
        for n, (resources, inventory, installs) in enumerate(nodes)
    ]
    return config, place_on_cluster(config, reports)


def plan_cluster(models, nodes, **options):
    return configure_and_plan(models, nodes, **options)[1]


def bundles(result, model=0):
    return [replica["bundles"] for replica in result.to_json()["models"][model]["replicas"]]


@pytest.mark.parametrize(
    ("cpus", "options", "expected"),
    [
        ([0, 16, 16], {}, [16, 16]),
        ([0, 64, 32, 32], {}, [32] * 4),
        ([8, 8], {"replicas": 4}, [4] * 4),
        ([8, 8], {"threads": 2}, [2] * 8),
        ([8, 8], {"min_replicas": 1, "max_replicas": 4}, [4]),
        ([8, 8], {"min_replicas": 0, "max_replicas": 100}, [8]),
    ],
)
def test_cpu_replicas_are_of_one_size(small, cpus, options, expected):
    assert bundles(plan_cluster([small], map(node, cpus), **options)) == [
        [{"CPU": n}] for n in expected
    ]


def test_memory_is_asked_for_where_it_runs_out_before_cores(small):
    ((bundle,), _) = bundles(plan_cluster([small], [node(64, gib=4)], threads=2))
    assert 1.3 * GIB < bundle["memory"] <= 2 * GIB


def test_each_gpu_type_gets_its_own_split_and_cpu_nodes_get_nothing(large):
    result = plan_cluster(
        [large], [node(32), node(64, 2, "H100"), node(16, 4, "L40S"), node(8, 1, "T4")]
    )
    assert parallel_configs(result) == ["TP1", "TP1", "TP2", "TP2"]
    assert bundles(result)[0] == [{"CPU": 8, "GPU": 1, "accelerator_type:H100": 0.001}]
    assert bundles(result)[3] == [{"CPU": 8, "GPU": 2, "accelerator_type:L40S": 0.001}]
    assert set(result.unused) == {"n0/cpu", "n3/cuda:0"} and "n2/cuda:0,cuda:1" in str(result)


def test_a_cpu_model_on_gpu_nodes_takes_no_gpu(small):
    models = [{"source": small, "name": "a", "device": "cpu"}, {"source": small, "name": "b"}]
    result = plan_cluster(models, [node(8, 1, "L4")])
    assert bundles(result, 0) == [[{"CPU": 4}]] and bundles(result, 1)[0][0]["GPU"] == 1
    assert result.models[0].replicas[0].env["CUDA_VISIBLE_DEVICES"] == ""


def test_replica_spans_nodes_only_if_no_node_holds_the_model(large):
    result = plan_cluster([large], [node(64), *[node(8, 2, "L4")] * 4], context=8192)
    assert parallel_configs(result) == ["TP2 x PP2"] * 2
    assert [r["nodes"] for r in result.to_json()["models"][0]["replicas"]] == [
        ["n1", "n2"],
        ["n3", "n4"],
    ]
    assert flag_value(result.models[0].replicas[0], "--distributed-executor-backend") == "ray"
    with pytest.raises(InputError, match=r"On n1: .* GiB more") as caught:
        plan_cluster([large], [node(64), node(8, 2, "L4")])
    assert caught.value.code == "no_suitable_node"


def test_nodes_without_the_engine_are_excluded(small):
    resources, inventory, installs = node(8, 1, "L4")
    nodes = [
        (resources, inventory, [each for each in installs if each.backends == ("cpu",)]),
        node(8, 1, "L4"),
    ]
    (replica,) = plan_cluster([small], nodes).models[0].replicas
    assert replica.placement_group.excluded_nodes == ("id0",)


def test_concurrency_is_over_all_replicas(large):
    model = plan_cluster([large], [node(16, 4, "RTX-6000-Ada")] * 2, concurrency=12).models[0]
    assert model.full_contexts >= 12 and {str(r.parallel) for r in model.replicas} == {"TP4"}


def test_gpu_cannot_be_selected_by_index(small):
    with pytest.raises(InputError, match="Ray picks the GPUs"):
        plan_cluster([small], [node(8, 2, "L4")], device="1")


def test_a_replica_runs_what_was_planned(small):
    config, result = configure_and_plan(
        [small], [node(2, gib=16)], context=1024, min_replicas=1, max_replicas=2
    )
    (replica,) = result.models[0].replicas
    (local,) = place_replica(config_for_replica(config, 0, replica), replica, []).models[0].replicas
    assert (local.command, local.env) == (replica.command, replica.env)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(0, 12), st.integers(0, 4), st.sampled_from(["L4", "H100"])),
        min_size=1,
        max_size=5,
    ),
    st.lists(
        st.tuples(st.sampled_from(["cpu", "auto"]), st.sampled_from(["auto", 1, 3])),
        min_size=1,
        max_size=3,
    ),
)
def test_no_node_is_over_committed(small, node_specs, settings_by_model):
    nodes = [
        node(cpus, gpus, gpu_type if gpus else None, gib=32) for cpus, gpus, gpu_type in node_specs
    ]
    models = [
        {"source": small, "name": f"m{n}", "device": device, "replicas": count}
        for n, (device, count) in enumerate(settings_by_model)
    ]
    try:
        result = plan_cluster(models, nodes)
    except InputError as error:
        assert error.code == "cluster_too_small"
        return
    used = Counter()
    for model, (device, count) in zip(result.models, settings_by_model, strict=True):
        assert count in ("auto", len(model.replicas))
        for replica in model.replicas:
            (bundle,) = replica.placement_group.bundles
            assert device != "cpu" or bundle.keys() <= {"CPU", "memory"}
            used.update({(replica.devices[0].node, k): amount for k, amount in bundle.items()})
    assert all(amount <= nodes[int(name[1:])][0][key] for (name, key), amount in used.items())


def test_thousand_gpus_get_a_thousand_replicas(small):
    resources, inventory, installs = node(64, 8, "H100")
    nodes = [(resources, replace(inventory), installs) for _ in range(125)]
    assert len(plan_cluster([small], nodes).models[0].replicas) == 1000


@pytest.mark.parametrize("options", [{"on_demand": True}, {"idle_seconds": 60}])
def test_swapping_models_is_refused(small, options):
    with pytest.raises(InputError) as caught:
        plan_cluster([small], [node(8)], **options)
    assert caught.value.code == "conflicting_options"


def test_node_with_another_engine_is_used_if_the_best_engines_nodes_are_too_small(large):
    resources, inventory, installs = node(8, 1, "H100")
    without_vllm = (resources, inventory, [each for each in installs if each.engine != "vllm"])
    (model,) = plan_cluster([large], [node(8, 1, "L4"), without_vllm]).models
    assert (model.engine, model.replicas[0].devices[0].node) == ("builtin", "n1")


def test_vllm_flag_sets_no_option_on_a_node_that_runs_the_builtin_engine(small):
    resources, inventory, installs = node(8, 1, "L4")
    without_vllm = resources, inventory, tuple(i for i in installs if i.engine == "builtin")
    # vLLM is chosen for the cluster, but its only node has too few GPUs for the flag.
    models = [{"source": small, "engine_args": "-tp 2 --max-model-len 1024"}]
    (model,) = plan_cluster(models, [node(8, 1, "L40S"), without_vllm]).models
    assert (model.engine, model.context) == ("builtin", SMALL_LLAMA["max_position_embeddings"])
