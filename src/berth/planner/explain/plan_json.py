"""A plan as `berth plan --json` writes it. Every key here is part of the released interface."""

from dataclasses import asdict
from typing import Any

from berth.engines.base import ReplicaPlan
from berth.planner.plan import ModelPlan, Plan
from berth.utils.units import format_ranges

FORMAT_VERSION = 1


def plan_to_json(plan: Plan) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "models": [_model_to_json(model) for model in plan.models],
        "unused": [{"device": device, "reason": str(why)} for device, why in plan.unused.items()],
        "warnings": [str(warning) for warning in plan.warnings],
    }


def _model_to_json(model: ModelPlan) -> dict[str, Any]:
    bounds = {}
    if model.replica_bounds:
        bounds["min_replicas"], bounds["max_replicas"] = model.replica_bounds
    return {
        "name": model.name,
        "engine": model.engine,
        "context": model.context,
        "on_demand": model.on_demand,
        "full_contexts": model.full_contexts,
        **bounds,
        "chat": asdict(model.chat) if model.chat else None,
        "reasons": [str(reason) for reason in model.reasons],
        "replicas": [_replica_to_json(replica) for replica in model.replicas],
        "alternatives": [asdict(alternative) for alternative in model.alternatives],
        "settings": [asdict(origin) for origin in model.origins],
    }


def _replica_to_json(replica: ReplicaPlan) -> dict[str, Any]:
    labels, on_cluster = replica.device_ids, dict[str, Any]()
    if replica.placement_group:
        labels = [device.label for device in replica.devices]  # ids repeat from node to node
        on_cluster["nodes"] = list(dict.fromkeys(device.node for device in replica.devices))
        on_cluster["bundles"] = [dict(bundle) for bundle in replica.placement_group.bundles]
    return {
        **on_cluster,
        "devices": replica.device_ids,
        "backend": replica.backend,
        "tensor_parallel": replica.parallel.tensor,
        "pipeline_parallel": replica.parallel.pipeline,
        "threads": replica.threads,
        "cpus": format_ranges(replica.cpus) or None,
        "memory": asdict(replica.memory),
        "device_memory": dict(zip(labels, map(asdict, replica.device_memory), strict=True)),
        "host_bytes": replica.host_bytes,
        "kv_tokens": replica.kv_tokens,
        "full_contexts": int(replica.full_contexts),
        "max_num_seqs": replica.max_num_seqs,
        "cache_pools": [asdict(pool) for pool in replica.cache_pools],
        "command": list(replica.command),
        "env": dict(replica.env),
    }
