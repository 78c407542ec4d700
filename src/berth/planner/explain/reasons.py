"""Writes a plan's reasons: one for each choice, and one for each device that is not used."""

from collections import Counter
from collections.abc import Iterator, Sequence

from berth.engines.base import CapacityRequest, DeviceBudget, ParallelConfig
from berth.hardware.inventory import Cpu, Device, Inventory
from berth.planner.allocation import ModelPlacement
from berth.planner.candidates import SHORT_CONTEXT, ModelCandidates
from berth.planner.cores import explain_threads
from berth.planner.explain.engine import explain_engine, warn_of_drawback
from berth.planner.memory_pool import CPU_ID, ReplicaPlacement
from berth.planner.plan import Message, join_names
from berth.planner.topology import describe_shared_link, is_busy
from berth.utils.units import format_size, pluralize


def explain_choices(placement: ModelPlacement, cpu: Cpu, is_only_model: bool) -> Iterator[Message]:
    """Explains a model's engine, context length, parallelism, replica count, threads and memory."""
    model, replicas, tier = placement.model, placement.replicas, placement.layout.tier
    # Replicas with the same kind of GPU and the same parallelism are explained only once.
    kinds = model.gpu_kinds
    samples = {(kinds.get(r.devices[0].id), r.capacity.parallel): r for r in reversed(replicas)}
    yield from explain_engine(model, replicas[0])
    yield _explain_context(placement, is_only_model)
    for replica in reversed(samples.values()):
        yield from _explain_parallelism(model, replica)
    yield from _explain_replica_count(placement, is_only_model)
    yield from explain_threads(cpu, replicas[0], model.config.threads)
    if tier != model.tiers[0] and all(device.integrated for device in tier):
        yield Message(
            "integrated_gpu",
            "The model runs on the integrated GPU, because it does not fit on the discrete GPUs "
            "with these settings and this context. Use --device discrete to see what fits there.",
        )
    if busy := [device.id for replica in replicas for device in replica.devices if is_busy(device)]:
        text = f"Other programs use memory on {join_names(busy)}. The plan uses only what is free."
        yield Message("busy_devices", text)
    for replica in reversed(samples.values()):
        yield from (Message("memory_estimate", text) for text in replica.estimate.reasons)


def list_warnings(placement: ModelPlacement) -> Iterator[str]:
    model, context = placement.model, placement.layout.context
    yield from model.warnings
    yield from warn_of_drawback(model, placement.replicas[0])
    if placement.replicas[0].on_cpu and model.has_gpus:
        yield Message(
            "cpu_fallback",
            f"Model {model.name!r} RUNS ON THE CPU, because it does not fit on the GPUs and "
            "--device allows the CPU.",
        )
    if not model.fixed_context and context < min(SHORT_CONTEXT, model.shape.context):
        text = f"Model {model.name!r} gets a context length of only {context:,} tokens."
        yield Message("short_context", text)
    for replica in placement.replicas:
        yield from replica.estimate.warnings


def _explain_context(placement: ModelPlacement, is_only_model: bool) -> Message:
    model, context = placement.model, placement.layout.context
    lead = f"The context length is {context:,} tokens"
    if model.config.context:
        return Message("context_requested", f"{lead}, as requested.")
    if context == model.shape.context:
        return Message("context_full", f"{lead}, which is the model's maximum.")
    limit = "fits in --kv-tokens" if model.config.kv_tokens else "fits in memory"
    if not is_only_model:
        limit += " beside the other models"
    text = f"{lead}, the longest that {limit}. The model supports {model.shape.context:,}."
    if model.estimator.can_use_int8_kv() and not model.config.kv_tokens:
        text += " With --kv-precision int8, the KV cache takes less memory for each token."
    return Message("context_shortened", text)


def _explain_parallelism(model: ModelCandidates, replica: ReplicaPlacement) -> Iterator[Message]:
    parallel, first = replica.capacity.parallel, replica.devices[0]
    if replica.on_cpu:
        if first.id == CPU_ID and any(tier[0].id.startswith("cpu:") for tier in model.tiers):
            text = "The replica spans the NUMA nodes, because the model does not fit on one."
            yield Message("spans_numa_nodes", text)
    elif model.config.spread:
        devices = join_names([device.id for device in replica.devices])
        yield Message("spread_requested", f"The layers are spread over {devices}, as requested.")
    elif parallel.size == 1:
        text = f"The weights and a full context fit on one {first.name}, so the model is not split."
        yield Message("single_gpu", text)
    else:
        yield from _explain_split(model, replica)


def _explain_split(model: ModelCandidates, replica: ReplicaPlacement) -> Iterator[Message]:
    config, parallel = model.config, replica.capacity.parallel
    requested = ParallelConfig(config.tensor_parallel or 1, config.pipeline_parallel or 1)
    prefers_layer_split = model.engine.capabilities.prefers_layer_split
    lead = f"Each replica uses {parallel.size} GPUs"
    if parallel.tensor > 1 and (link := describe_shared_link(replica.devices[: parallel.tensor])):
        lead += f" that share {link}"
    if parallel == requested:
        yield Message("split_requested", f"{lead}, as requested.")
        return

    split = "That" if prefers_layer_split else str(parallel)
    contexts = pluralize(config.concurrency or 1, "full context")
    text = f"{lead}. {split} is the smallest split that holds {contexts}"
    text += f" with {pluralize(config.replicas, 'replica')}." if config.replicas else "."
    gpu = max(replica.devices, key=lambda device: device.free_bytes)
    capacity = CapacityRequest(ParallelConfig(), replica.capacity.context)
    unsplit = model.place(replica.backend, [DeviceBudget(gpu, gpu.free_bytes)], capacity)
    if not unsplit.fits:
        needed = format_size(unsplit.estimate.device_memory[0].total_bytes)
        free = format_size(gpu.free_bytes)
        text += f" On one GPU, the model and one context would need {needed}, and {free} is free."
    yield Message("split_needed", text)

    if parallel.pipeline > requested.pipeline and not prefers_layer_split:
        why = "no tensor-parallel size alone meets the settings"
        if parallel.tensor == 1 and requested.size == 1:
            why = model.estimator.invalid_tp_reason(parallel.size) or why
        text = f"The layers are divided into {parallel.pipeline} pipeline stages, because {why}."
        yield Message("pipeline_needed", text)


def _explain_replica_count(placement: ModelPlacement, is_only_model: bool) -> Iterator[Message]:
    config, replicas = placement.model.config, pluralize(len(placement.replicas), "replica")
    if config.spread:
        return
    if config.replicas:
        yield Message("replicas_requested", f"The model has {replicas}, as requested.")
    elif config.leave_headroom:
        yield Message(
            "leaves_headroom",
            "The model takes little more memory than it needs, so that other models can load. "
            "Use --replicas or --concurrency to give it more.",
        )
    elif not placement.replicas[0].on_cpu:
        why = "as many as fit" if is_only_model else "its fair share of the devices"
        yield Message("replicas_fill_devices", f"The model has {replicas}, which is {why}.")
    elif len(placement.replicas) > 1:
        text = "Each NUMA node gets one replica, pinned to that node's cores and memory."
        yield Message("replica_per_numa_node", text)


def explain_unused_devices(
    inventory: Inventory, placements: Sequence[ModelPlacement]
) -> dict[str, Message]:
    """Maps each unused device's id to a clause, which joins the models' two commonest reasons."""
    used = {d.id for placement in placements for r in placement.replicas for d in r.devices}
    unused = [device for device in (*inventory.devices, *inventory.hidden) if device.id not in used]
    by_model = [_explain_unused_by(placement, unused) for placement in placements]
    reasons = {}
    for device, given in zip(unused, zip(*by_model, strict=True), strict=True):
        top = [reason for reason, _ in Counter(given).most_common(2)]
        reasons[device.id] = Message(top[0].code, "; ".join(top))
    return reasons


def _explain_unused_by(placement: ModelPlacement, devices: Sequence[Device]) -> Iterator[Message]:
    """Yields the reason why one model does not use each of the devices."""
    model, config = placement.model, placement.model.config
    tier_ids = {device.id for device in placement.layout.tier}
    sizes = {model.gpu_kinds.get(r.devices[0].id): len(r.devices) for r in placement.replicas}
    for device in devices:
        in_tier, free = device.id in tier_ids, format_size(device.free_bytes)
        if device.id in model.excluded:
            yield model.excluded[device.id]
        elif is_busy(device):
            total = format_size(device.memory_bytes)
            yield Message("busy", f"the GPU is busy, with only {free} of {total} free")
        elif device.integrated and not in_tier and not placement.replicas[0].on_cpu:
            text = "a discrete GPU is faster; use --device integrated to select this one"
            yield Message("slower_integrated_gpu", text)
        elif not in_tier:
            text = "the model does not fit there with these settings and this context"
            yield Message("does_not_fit", text)
        elif config.replicas:
            yield Message("not_needed", "the replicas that were requested fit on other GPUs")
        elif config.leave_headroom:
            yield Message("kept_free", "the GPU is kept free for the next model to load")
        elif (size := sizes.get(model.gpu_kinds[device.id], 1)) > 1:
            text = f"a replica needs {size} GPUs of one kind, and too few are left"
            yield Message("incomplete_group", text)
        else:
            yield Message("does_not_fit", f"{free} of free memory is too little for a replica")
