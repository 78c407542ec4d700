"""Turns a plan into Ray Serve deployments: the gateway, and one for each kind of replica."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from ray import serve

from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan
from berth.engines.base import ReplicaPlan, ServedModelConfig
from berth.planner.plan import ModelPlan
from berth.ray.ingress import GatewayActor
from berth.ray.internals import HEAD_RESOURCE
from berth.ray.placement import config_for_replica, export_config
from berth.ray.remote import ReplicaDeployment
from berth.ray.replica import ReplicaActor

GATEWAY_DEPLOYMENT = "gateway"

_LOGGING_CONFIG = {"enable_access_log": False}
_STATUS_PERIOD_SECONDS = 2
_MAX_ACTOR_STARTS = 2  # Each actor tries to start its engine several times.
_TARGET_CPU_REQUESTS = 8  # per replica, above which the autoscaler adds another
_TARGET_GPU_REQUESTS = 64
_MAX_GATEWAY_REQUESTS = 2**20  # In effect there is no limit, since the gateway has its own queues.


def build_application(
    config: ServeConfig, plan: PreparedPlan, *, behind_proxy: bool
) -> serve.Application:
    """Build the application. Unless it is behind Ray's proxy, the gateway binds its own ports."""
    exported, used_names = export_config(config), {GATEWAY_DEPLOYMENT}
    deployments = []
    for index, (model, served) in enumerate(zip(plan.models, plan.served, strict=True)):
        for replicas in _group_identical(model.replicas):
            options = _deployment_options(config, model, served, replicas)
            name = options["name"] = _claim_name(options.get("name") or model.name, used_names)
            replica = replicas[0]
            replica_config = config_for_replica(exported, index, replica)
            actors = serve.deployment(ReplicaActor, **options).bind(replica_config, replica)
            limited = replace(replica, max_num_seqs=options["max_ongoing_requests"])
            deployments.append((ReplicaDeployment(name, model.name, limited), actors))
    # The largest replicas go first, before smaller ones can fragment the nodes that they need.
    deployments.sort(key=lambda pair: (pair[0].plan.backend == "cpu", -len(pair[0].plan.devices)))
    gateway = serve.deployment(
        serve.ingress()(GatewayActor),
        name=GATEWAY_DEPLOYMENT,
        ray_actor_options={"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}},
        max_ongoing_requests=_MAX_GATEWAY_REQUESTS,
        max_constructor_retry_count=20 if behind_proxy else 1,  # A busy port must fail at once.
        graceful_shutdown_wait_loop_s=0.2,
        logging_config=_LOGGING_CONFIG,
    )
    app: serve.Application = gateway.bind(config.server, plan, deployments, behind_proxy)
    return app


def _group_identical(replicas: tuple[ReplicaPlan, ...]) -> list[list[ReplicaPlan]]:
    """Group the replicas that ask Ray for the same resources, and so can share a deployment."""
    groups: dict[str, list[ReplicaPlan]] = defaultdict(list)
    for replica in replicas:
        assert replica.placement_group
        key = replica.placement_group.bundles, replica.parallel, replica.backend
        groups[repr(key)].append(replica)
    return list(groups.values())


def _deployment_options(
    config: ServeConfig, model: ModelPlan, served: ServedModelConfig, replicas: list[ReplicaPlan]
) -> dict[str, Any]:
    """Return the arguments of `serve.deployment` for a group of identical replicas."""
    replica, ray_options = replicas[0], served.ray_options
    assert replica.placement_group
    bundles = [dict(bundle) for bundle in replica.placement_group.bundles]
    # When a replica spans nodes, the GPUs go to the engine's own Ray workers, not to the actor.
    num_gpus = 0 if replica.spans_nodes else bundles[0].get("GPU", 0)
    actor_options: dict[str, Any] = {"num_cpus": bundles[0].get("CPU", 0), "num_gpus": num_gpus}
    if ray_options.runtime_env:
        actor_options["runtime_env"] = dict(ray_options.runtime_env)
    options = {
        "ray_actor_options": actor_options,
        "placement_group_bundles": bundles,
        "placement_group_strategy": "PACK",
        "max_ongoing_requests": min(each.max_num_seqs for each in replicas),
        "request_router_config": {
            "request_router_class": f"{__package__}.request_router.BerthRequestRouter",
            "request_routing_stats_period_s": _STATUS_PERIOD_SECONDS,
        },
        "max_constructor_retry_count": _MAX_ACTOR_STARTS,
        "graceful_shutdown_wait_loop_s": 0.5,
        "graceful_shutdown_timeout_s": config.server.drain_seconds + 10,
        "logging_config": _LOGGING_CONFIG,
        **ray_options.deployment,
    }
    if excluded_nodes := replica.placement_group.excluded_nodes:
        selector = {"ray.io/node-id": f"!in({','.join(excluded_nodes)})"}
        options["placement_group_bundle_label_selector"] = [selector] * len(bundles)
    if not model.replica_bounds:
        return options | {"num_replicas": len(replicas)}
    target = _TARGET_CPU_REQUESTS if replica.backend == "cpu" else _TARGET_GPU_REQUESTS
    min_replicas, max_replicas = model.replica_bounds
    autoscaling = {
        "min_replicas": min_replicas,
        "initial_replicas": max(1, min_replicas),  # A model that cannot start must fail at once.
        "max_replicas": max_replicas,
        "target_ongoing_requests": max(1, min(target, options["max_ongoing_requests"] // 2)),
    }
    return options | {"autoscaling_config": autoscaling | dict(ray_options.autoscaling)}


def _claim_name(wanted: str, used_names: set[str]) -> str:
    """Return a unique deployment name that is safe in the names of actors and log files."""
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", wanted).strip("-.")[-60:] or "model"
    candidates = (stem if n == 1 else f"{stem}-{n}" for n in range(1, len(used_names) + 2))
    name = next(name for name in candidates if name not in used_names)
    used_names.add(name)
    return name
