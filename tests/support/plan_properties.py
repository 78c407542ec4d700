"""Random machines, models and settings, and the properties that every plan must have."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from hypothesis import event
from hypothesis import strategies as st

from berth.checkpoints.config_shape import shape_from_config
from berth.checkpoints.safetensors_checkpoint import SafetensorsCheckpoint
from berth.checkpoints.shape import LayerShape
from berth.config.flags import Flags
from berth.config.settings import DeploymentConfig
from berth.engines.discovery import assume_installs
from berth.engines.registry import ADAPTERS
from berth.errors import InputError
from berth.hardware.inventory import Cpu, Device, Inventory, Links, NumaNode
from berth.planner.engine_choice import choose_engine_again
from berth.planner.explain.plan_text import format_plan
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.planning import make_plan

GIB = 2**30
sample = st.sampled_from


def rarely(*values):
    """Draws one of the values a fifth of the time, and otherwise None."""
    return sample([None] * 4 * len(values) + list(values))


@st.composite
def inventories(draw):
    total, cores, node_count = draw(sample([32, 128, 1024])) * GIB, 16, draw(sample([1, 2, 4]))
    free = int(total * draw(sample([1, 0.6])))
    nodes = [
        NumaNode(n, tuple(range(n, cores, node_count)), total // node_count, total // node_count)
        for n in range(node_count)
    ]
    devices = []
    for _ in range(draw(st.integers(0, 3))):
        gib, backend = (
            draw(sample([8, 24, 45, 48, 80, 141])),
            draw(sample(["cuda", "cuda", "rocm"])),
        )
        integrated = draw(st.integers(0, 5)) == 5
        for _ in range(draw(st.integers(1, 2 if integrated else 8))):
            size = total if integrated else gib * GIB
            device = Device(f"{backend}:{len(devices)}", f"GPU {gib // 10}", size, size, integrated)
            links = Links(draw(rarely("a", "b")), numa_node=draw(sample("01")))
            left = int(size * (draw(rarely(0.02, 0.5, 0.93)) or 1))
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
    kv_heads = draw(sample([1, 2, 3, 4, 8]))
    heads = kv_heads * draw(sample([2, 4, 7, 8]))
    config = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    config |= {"hidden_size": 128 * heads, "intermediate_size": draw(sample([1536, 11008, 28672]))}
    config |= {
        "num_hidden_layers": draw(st.integers(2, 64)),
        "vocab_size": draw(sample([32000, 201088])),
    }
    config |= {"max_position_embeddings": draw(sample([100, 8192, 40000, 262144]))}
    config |= draw(rarely({"num_experts": 64, "moe_intermediate_size": 768})) or {}
    config |= draw(rarely({"sliding_window": 512, "sliding_window_pattern": 4})) or {}
    config |= (
        draw(rarely({"full_attention_interval": 2, "mamba_n_heads": 16, "mamba_head_dim": 64}))
        or {}
    )
    return config | {"quantization_config": draw(rarely({"quant_method": "awq"}))}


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
def planner_inputs(draw):
    inventory, installs = assume_installs(
        draw(inventories()), draw(sample([None, "0.10.1", "0.19.0"]))
    )
    machine = Machine(inventory, installs, ADAPTERS)
    ids = [device.id for device in inventory.devices]
    requests, model_configs = [], {}
    for name in "abc"[: draw(sample([1, 1, 2, 3]))]:
        model_configs[name] = config = draw(configs())
        shape, is_gguf = shape_from_config(config, Path())[0], draw(st.booleans())
        flags = rarely("-ngl 5", "-np 2") if is_gguf else rarely("--gpu-memory-utilization 0.45")
        deployment = DeploymentConfig(
            excluded=tuple(draw(st.lists(sample(ids), max_size=2))) if ids else (),
            devices=draw(rarely(("cpu",))) or (),
            replicas=draw(rarely(1, 2, 3)),
            tensor_parallel=None if is_gguf else draw(rarely(1, 2, 4)),
            pipeline_parallel=draw(rarely(1, 2)),
            context=draw(rarely(100, shape.context)),
            concurrency=draw(rarely(2, 5, 20)),
            engine_args=Flags.parse(draw(flags) or ""),
        )
        shape = as_gguf(shape) if is_gguf else shape
        checkpoint = SafetensorsCheckpoint(path=Path(), config=config, shape=shape)
        request = ModelRequest(name, checkpoint, deployment, ADAPTERS["vllm"])
        requests.append(choose_engine_again(request, machine))
    return requests, machine, model_configs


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


def check_settings_are_kept(deployment, model):
    used = [device.id for replica in model.replicas for device in replica.devices]
    gpus = [name for name in used if not name.startswith("cpu")]
    assert len(set(gpus)) == len(gpus) and not set(gpus) & set(deployment.excluded)
    assert not (deployment.devices and gpus)
    assert deployment.replicas in (None, len(model.replicas)) and deployment.context in (
        None,
        model.context,
    )
    assert model.full_contexts >= (deployment.concurrency or 1)
    for replica in model.replicas:
        assert replica.full_contexts >= 1
        assert deployment.tensor_parallel in (None, replica.parallel.tensor)
        assert deployment.pipeline_parallel in (None, replica.parallel.pipeline)


def check_memory(plan):
    used_bytes, host_bytes = Counter(), 0
    for replica in (replica for model in plan.models for replica in model.replicas):
        host_bytes += replica.host_bytes
        for device, usage in zip(replica.devices, replica.device_memory, strict=True):
            assert min(usage.weights_bytes, usage.overhead_bytes, usage.kv_bytes) >= 0
            used_bytes[device] += usage.total_bytes
            host_bytes += usage.total_bytes * device.shared_memory
            if utilization := replica.flags.number("--gpu-memory-utilization"):
                assert (
                    device.backend == "cpu"
                    or utilization * device.memory_bytes <= usage.total_bytes + 1
                )
    assert all(size <= device.free_bytes for device, size in used_bytes.items())
    assert host_bytes <= plan.inventory.cpu.free_bytes
    return {device.id for device in used_bytes}


def plan_or_error(requests, machine):
    try:
        return make_plan(requests, machine)
    except InputError as error:
        return str(error)


def check_plan(inputs):
    """Checks that a plan is deterministic, fits in memory and keeps every setting."""
    requests, machine, model_configs = inputs
    plan = plan_or_error(requests, machine)
    event("refused" if isinstance(plan, str) else "planned")
    if isinstance(plan, str):
        return
    assert plan == plan_or_error(requests, machine)
    used = check_memory(plan)
    assert plan.unused.keys() == {device.id for device in machine.inventory.devices} - used
    for request, model in zip(requests, plan.models, strict=True):
        check_settings_are_kept(request.config, model)
        for replica in model.replicas:
            check_split(model_configs[model.name], replica)
        assert f"{model.context:,} tokens" in format_plan(plan)
