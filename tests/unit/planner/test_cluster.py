from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.config.documents import document_from_python
from berth.config.serve_config import read_serve_config
from berth.controller.prepare import resolve_checkpoint
from berth.controller.prepare_machine import read_described_machine
from berth.errors import InputError
from berth.ray.placement import (
    NodeReport,
    RayNode,
    config_for_replica,
    place_on_cluster,
    place_replica,
)
from tests.support.plans import GIB, flag, splits
from tests.support.shapes import QWEN3_30B, write_config

SMALL = {
    "model_type": "llama",
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32000},
    "max_position_embeddings": 4096,
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return str(write_config(tmp_path_factory.mktemp("small"), SMALL))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return str(write_config(tmp_path_factory.mktemp("large"), QWEN3_30B))


def node(cpus, gpus=0, kind=None, gib=256, more=None):
    inventory, builds = read_described_machine(
        f"{f'{gpus}x{kind}+' if gpus else ''}{cpus or 1} cores+{gib}GB RAM", None
    )
    builds = [build for build in builds if build.engine == "builtin" or build.backends == ("cuda",)]
    resources = {"CPU": cpus, "GPU": gpus, "memory": gib * GIB} | (more or {})
    return resources | ({f"accelerator_type:{kind}": 1} if kind else {}), inventory, tuple(builds)


def planned(models, nodes, **options):
    order = read_serve_config([document_from_python({"models": models}, "file")], (), options)
    sources = {recipe.names[0]: resolve_checkpoint(recipe) for recipe in order.recipes}
    reports = [
        (RayNode(f"id{n}", f"n{n}", resources, n == 0), NodeReport(inventory, builds, sources))
        for n, (resources, inventory, builds) in enumerate(nodes)
    ]
    return order, place_on_cluster(order, reports)


def plan(models, nodes, **options):
    return planned(models, nodes, **options)[1]


def bundles(placement, model=0):
    return [replica["bundles"] for replica in placement.to_json()["models"][model]["replicas"]]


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
    assert bundles(plan([small], map(node, cpus), **options)) == [[{"CPU": n}] for n in expected]


def test_memory_is_asked_for_where_it_runs_out_before_cores(small):
    ((bundle,), _) = bundles(plan([small], [node(64, gib=4)], threads=2))
    assert 1.3 * GIB < bundle["memory"] <= 2 * GIB


def test_a_shape_for_each_kind_of_card_and_none_on_cpus(large):
    placement = plan(
        [large], [node(32), node(64, 2, "H100"), node(16, 4, "L40S"), node(8, 1, "T4")]
    )
    assert splits(placement) == ["TP1", "TP1", "TP2", "TP2"]
    assert bundles(placement)[0] == [{"CPU": 8, "GPU": 1, "accelerator_type:H100": 0.001}]
    assert bundles(placement)[3] == [{"CPU": 8, "GPU": 2, "accelerator_type:L40S": 0.001}]
    assert set(placement.unused) == {"n0/cpu", "n3/cuda:0"} and "n2/cuda:0,cuda:1" in str(placement)


def test_a_cpu_model_on_gpu_nodes_takes_no_gpu(small):
    models = [{"source": small, "name": "a", "device": "cpu"}, {"source": small, "name": "b"}]
    placement = plan(models, [node(8, 1, "L4")])
    assert bundles(placement, 0) == [[{"CPU": 4}]] and bundles(placement, 1)[0][0]["GPU"] == 1
    assert placement.models[0].replicas[0].env["CUDA_VISIBLE_DEVICES"] == ""


def test_across_nodes_only_where_no_node_holds_it(large):
    placement = plan([large], [node(64), *[node(8, 2, "L4")] * 4], context=8192)
    assert splits(placement) == ["TP2 x PP2"] * 2
    assert [r["nodes"] for r in placement.to_json()["models"][0]["replicas"]] == [
        ["n1", "n2"],
        ["n3", "n4"],
    ]
    assert flag(placement.models[0].replicas[0], "--distributed-executor-backend") == "ray"
    with pytest.raises(InputError, match=r"fits no node.*\nOn n1: .* short"):
        plan([large], [node(64), node(8, 2, "L4")])


def test_nodes_without_the_engine_are_kept_from_ray(small):
    resources, inventory, builds = node(8, 1, "L4")
    nodes = [
        (resources, inventory, [b for b in builds if b.backends == ("cpu",)]),
        node(8, 1, "L4"),
    ]
    (replica,) = plan([small], nodes).models[0].replicas
    assert replica.placement_group.excluded_nodes == ("id0",)


def test_concurrency_is_over_all_replicas(large):
    model = plan([large], [node(16, 4, "RTX-6000-Ada")] * 2, concurrency=12).models[0]
    assert model.full_contexts >= 12 and {str(r.parallel) for r in model.replicas} == {"TP4"}


def test_a_card_cannot_be_chosen_by_number(small):
    with pytest.raises(InputError, match="Ray picks the GPUs"):
        plan([small], [node(8, 2, "L4")], device="1")


def test_a_replica_runs_what_was_planned(small):
    order, placement = planned(
        [small], [node(2, gib=16)], context=1024, min_replicas=1, max_replicas=2
    )
    (replica,) = placement.models[0].replicas
    (own,) = place_replica(config_for_replica(order, 0, replica), replica, []).models[0].replicas
    assert (own.command, own.env) == (replica.command, replica.env)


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
def test_no_node_is_over_committed(small, kinds, wishes):
    nodes = [node(cpus, gpus, kind if gpus else None, gib=32) for cpus, gpus, kind in kinds]
    models = [
        {"source": small, "name": f"m{n}", "device": device, "replicas": count}
        for n, (device, count) in enumerate(wishes)
    ]
    try:
        placement = plan(models, nodes)
    except InputError as error:
        assert "too small" in str(error) or "no free CPU" in str(error)
        return
    taken = Counter()
    for model, (device, count) in zip(placement.models, wishes, strict=True):
        assert count in ("auto", len(model.replicas))
        for replica in model.replicas:
            (bundle,) = replica.placement_group.bundles
            assert device != "cpu" or bundle.keys() <= {"CPU", "memory"}
            taken.update({(replica.devices[0].node, k): amount for k, amount in bundle.items()})
    assert all(amount <= nodes[int(name[1:])][0][key] for (name, key), amount in taken.items())


def test_a_thousand_replicas(small):
    resources, inventory, builds = node(64, 8, "H100")
    nodes = [(resources, replace(inventory), builds) for _ in range(125)]
    assert len(plan([small], nodes).models[0].replicas) == 1000
