"""What holds of every plan, over random machines, models and settings."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from hypothesis import event, given, settings
from hypothesis import strategies as st

from berth.checkpoints.config_shape import shape_from_config
from berth.checkpoints.shape import LayerShape
from berth.config.flags import Flags
from berth.config.settings import DeploymentConfig
from berth.engines.discovery import assumed_builds
from berth.errors import InputError
from berth.hardware.inventory import Cpu, Device, Inventory, Links, NumaNode
from berth.planner.explain.plan_text import format_plan
from berth.planner.inputs import ModelRequest
from berth.planner.planning import make_plan

GIB = 2**30
one_of = st.sampled_from


def seldom(*values):
    return one_of([None] * 4 * len(values) + list(values))


@st.composite
def machines(draw):
    total, cores, node_count = draw(one_of([32, 128, 1024])) * GIB, 16, draw(one_of([1, 2, 4]))
    free = int(total * draw(one_of([1, 0.6])))
    nodes = [
        NumaNode(n, tuple(range(n, cores, node_count)), total // node_count, total // node_count)
        for n in range(node_count)
    ]
    devices = []
    for _ in range(draw(st.integers(0, 3))):
        gib, backend = (
            draw(one_of([8, 24, 45, 48, 80, 141])),
            draw(one_of(["cuda", "cuda", "rocm"])),
        )
        integrated = draw(st.integers(0, 5)) == 5
        for _ in range(draw(st.integers(1, 2 if integrated else 8))):
            size = total if integrated else gib * GIB
            device = Device(f"{backend}:{len(devices)}", f"GPU {gib // 10}", size, size, integrated)
            links = Links(draw(seldom("a", "b")), numa_node=draw(one_of("01")))
            left = int(size * (draw(seldom(0.02, 0.5, 0.93)) or 1))
            devices.append(
                replace(
                    device,
                    free_bytes=left,
                    shared_memory=integrated,
                    links=links,
                    mask_entry=str(len(devices)),
                )
            )
    return Inventory(Cpu(cores, total, free, nodes=tuple(nodes)), tuple(devices))


@st.composite
def configs(draw):
    kv_heads = draw(one_of([1, 2, 3, 4, 8]))
    heads = kv_heads * draw(one_of([2, 4, 7, 8]))
    config = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    config |= {"hidden_size": 128 * heads, "intermediate_size": draw(one_of([1536, 11008, 28672]))}
    config |= {
        "num_hidden_layers": draw(st.integers(2, 64)),
        "vocab_size": draw(one_of([32000, 201088])),
    }
    config |= {"max_position_embeddings": draw(one_of([100, 8192, 40000, 262144]))}
    config |= draw(seldom({"num_experts": 64, "moe_intermediate_size": 768})) or {}
    config |= draw(seldom({"sliding_window": 512, "sliding_window_pattern": 4})) or {}
    config |= (
        draw(seldom({"full_attention_interval": 2, "mamba_n_heads": 16, "mamba_head_dim": 64}))
        or {}
    )
    return config | {"quantization_config": draw(seldom({"quant_method": "awq"}))}


def as_gguf(shape):
    layers = [
        LayerShape(x.attention, x.recurrence, stored_bytes=sum(m.num_params for m in x.matrices))
        for x in shape.layers
    ]
    table = shape.vocab_size * shape.hidden_size
    return replace(
        shape, format="gguf", layers=tuple(layers), embedding_bytes=table, output_bytes=table
    )


@st.composite
def problems(draw):
    inventory, builds = assumed_builds(draw(machines()), draw(one_of([(), (0, 10, 1), (0, 19, 0)])))
    ids = [device.id for device in inventory.devices]
    requests, sources = [], {}
    for name in "abc"[: draw(one_of([1, 1, 2, 3]))]:
        sources[name] = config = draw(configs())
        shape, is_gguf = shape_from_config(config, Path())[0], draw(st.booleans())
        flags = seldom("-ngl 5", "-np 2") if is_gguf else seldom("--gpu-memory-utilization 0.45")
        runtime = DeploymentConfig(
            excluded=tuple(draw(st.lists(one_of(ids), max_size=2))) if ids else (),
            devices=draw(seldom(("cpu",))) or (),
            replicas=draw(seldom(1, 2, 3)),
            tensor_parallel=None if is_gguf else draw(seldom(1, 2, 4)),
            pipeline_parallel=draw(seldom(1, 2)),
            context=draw(seldom(100, shape.context)),
            concurrency=draw(seldom(2, 5, 20)),
            engine_args=Flags.parse(draw(flags) or ""),
        )
        requests.append(ModelRequest(name, as_gguf(shape) if is_gguf else shape, runtime))
    return requests, inventory, builds, sources


def check_split(config, replica):
    tensor, kv_heads = replica.parallel.tensor, config["num_key_value_heads"]
    assert len(set(replica.devices)) == len(replica.devices) == replica.parallel.size
    assert config["num_attention_heads"] % tensor == 0
    assert kv_heads % tensor == 0 or tensor % kv_heads == 0
    step = 128 if config["quantization_config"] else 1
    assert config.get("moe_intermediate_size", config["intermediate_size"]) % (tensor * step) == 0
    assert replica.parallel.pipeline <= config["num_hidden_layers"] + 1
    if tensor > 1:
        assert len({(device.name, device.backend) for device in replica.devices}) == 1


def check_settings_are_kept(runtime, model):
    used = [device.id for replica in model.replicas for device in replica.devices]
    cards = [name for name in used if not name.startswith("cpu")]
    assert len(set(cards)) == len(cards) and not set(cards) & set(runtime.excluded)
    assert not (runtime.devices and cards)
    assert runtime.replicas in (None, len(model.replicas)) and runtime.context in (
        None,
        model.context,
    )
    assert model.full_contexts >= (runtime.concurrency or 1)
    for replica in model.replicas:
        assert replica.full_contexts >= 1
        assert runtime.tensor_parallel in (None, replica.parallel.tensor)
        assert runtime.pipeline_parallel in (None, replica.parallel.pipeline)


def check_memory(plan):
    taken, host_bytes = Counter(), 0
    for replica in (replica for model in plan.models for replica in model.replicas):
        host_bytes += replica.host_bytes
        for device, share in zip(replica.devices, replica.device_memory, strict=True):
            assert min(share.weights_bytes, share.overhead_bytes, share.kv_bytes) >= 0
            taken[device] += share.total_bytes
            host_bytes += share.total_bytes * device.shared_memory
            if asked := replica.flags.number("--gpu-memory-utilization"):
                assert (
                    device.backend == "cpu" or asked * device.memory_bytes <= share.total_bytes + 1
                )
    assert all(size <= device.free_bytes for device, size in taken.items())
    assert host_bytes <= plan.inventory.cpu.free_bytes
    return {device.id for device in taken}


def outcome(requests, inventory, builds):
    try:
        return make_plan(requests, inventory, builds)
    except InputError as error:
        return str(error)


@settings(max_examples=300)
@given(problems())
def test_every_plan(problem):
    requests, inventory, builds, sources = problem
    plan = outcome(requests, inventory, builds)
    event("refused" if isinstance(plan, str) else "planned")
    if isinstance(plan, str):
        return
    assert plan == outcome(requests, inventory, builds)
    used = check_memory(plan)
    assert plan.unused.keys() == {device.id for device in inventory.devices} - used
    for request, model in zip(requests, plan.models, strict=True):
        check_settings_are_kept(request.config, model)
        for replica in model.replicas:
            check_split(sources[model.name], replica)
        assert f"{model.context:,} tokens" in format_plan(plan)
