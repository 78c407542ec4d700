"""A plan as `berth plan --json` writes it."""

from dataclasses import asdict
from typing import Any

from berth.planner.plan import ModelPlan, Plan, ReplicaPlan
from berth.utils.units import format_ranges


def plan_to_json(plan: Plan) -> dict[str, Any]:
    return {
        "models": [_model(model) for model in plan.models],
        "unused": [{"device": device, "reason": reason} for device, reason in plan.unused.items()],
        "warnings": list(plan.warnings),
    }


def _model(model: ModelPlan) -> dict[str, Any]:
    return {
        "name": model.name,
        "engine": model.engine,
        "context": model.context,
        "on_demand": model.on_demand,
        "full_contexts": model.full_contexts,
        **dict(zip(("min_replicas", "max_replicas"), model.replica_bounds or (), strict=False)),
        "reasons": list(model.reasons),
        "replicas": [_replica(replica) for replica in model.replicas],
        "alternatives": [asdict(alternative) for alternative in model.alternatives],
        "settings": [asdict(origin) for origin in model.origins],
    }


def _replica(replica: ReplicaPlan) -> dict[str, Any]:
    ids = keys = replica.device_ids
    on_cluster: dict[str, Any] = {}
    if replica.placement_group:
        keys = [device.label for device in replica.devices]
        on_cluster = {
            "nodes": list(dict.fromkeys(device.node for device in replica.devices)),
            "bundles": [dict(bundle) for bundle in replica.placement_group.bundles],
        }
    return {
        **on_cluster,
        "devices": ids,
        "backend": replica.device_backend.backend,
        "tensor_parallel": replica.parallel.tensor,
        "pipeline_parallel": replica.parallel.pipeline,
        "threads": replica.threads,
        "cpus": format_ranges(replica.cpus) or None,
        "memory": asdict(replica.memory),
        "device_memory": dict(zip(keys, map(asdict, replica.device_memory), strict=True)),
        "host_bytes": replica.host_bytes,
        "kv_tokens": replica.kv_tokens,
        "full_contexts": int(replica.full_contexts),
        "command": list(replica.command),
        "env": dict(replica.env),
    }
