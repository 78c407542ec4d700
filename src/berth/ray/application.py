"""A plan as Ray Serve's deployments: one for each shape of replica, and the gateway."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from ray import serve

from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan
from berth.engines.base.adapter import ServedModelConfig
from berth.planner.plan import ModelPlan, ReplicaPlan
from berth.ray.discovery import HEAD_RESOURCE, portable
from berth.ray.ingress import GatewayActor
from berth.ray.placement import config_for_replica
from berth.ray.remote import Shape
from berth.ray.replica import ReplicaActor

GATEWAY = "gateway"

_QUIET = {"enable_access_log": False}
_STATE_PERIOD_SECONDS = 2
_MOST_FAILED_STARTS = 2  # each of which is several tries at the engine
_USUAL_LOAD = {"cpu": 8, "gpu": 64}  # requests on a replica, above which another is added
_UNLIMITED = 2**20  # the gateway has its own queues


def application(
    order: ServeConfig, placement: PreparedPlan, *, own_ports: bool
) -> serve.Application:
    """With `own_ports` the gateway listens by itself, and not behind Ray's proxy."""
    sent, names = portable(order), {GATEWAY}
    wanted: list[tuple[int, ReplicaPlan, dict[str, Any]]] = []
    for index, (model, served) in enumerate(zip(placement.models, placement.served, strict=True)):
        by_shape: dict[str, list[ReplicaPlan]] = defaultdict(list)
        for replica in model.replicas:
            assert replica.placement_group
            by_shape[
                repr(
                    (
                        replica.placement_group.bundles,
                        replica.parallel,
                        replica.device_backend.backend,
                    )
                )
            ].append(replica)
        for replicas in by_shape.values():
            options = _options(order, model, served, replicas)
            options["name"] = _unused_name(options.get("name") or model.name, names)
            wanted.append((index, replicas[0], options))
    # The largest go first, before smaller ones can break up the nodes that they need.
    wanted.sort(key=lambda each: (each[1].device_backend.backend == "cpu", -len(each[1].devices)))
    shapes = [
        Shape(
            options["name"], index, replace(replica, max_num_seqs=options["max_ongoing_requests"])
        )
        for index, replica, options in wanted
    ]
    hosts = [
        serve.deployment(ReplicaActor, **options).bind(
            config_for_replica(sent, index, replica), replica
        )
        for index, replica, options in wanted
    ]
    gateway = serve.deployment(
        serve.ingress()(GatewayActor),
        name=GATEWAY,
        ray_actor_options={"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}},
        max_ongoing_requests=_UNLIMITED,
        max_constructor_retry_count=1 if own_ports else 20,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config=_QUIET,
    )
    app: serve.Application = gateway.bind(order.server, placement, shapes, hosts, own_ports)
    return app


def _options(
    order: ServeConfig, model: ModelPlan, served: ServedModelConfig, replicas: list[ReplicaPlan]
) -> dict[str, Any]:
    replica, hosting = replicas[0], served.ray_options
    assert replica.placement_group
    bundles = [dict(bundle) for bundle in replica.placement_group.bundles]
    # Across nodes the GPUs are for vLLM's own workers.
    gpus = 0 if replica.spans_nodes else bundles[0].get("GPU", 0)
    actor: dict[str, Any] = {"num_cpus": bundles[0].get("CPU", 0), "num_gpus": gpus}
    if hosting.runtime_env:
        actor["runtime_env"] = dict(hosting.runtime_env)
    options = {
        "ray_actor_options": actor,
        "placement_group_bundles": bundles,
        "placement_group_strategy": "PACK",
        "max_ongoing_requests": min(each.max_num_seqs for each in replicas),
        "request_router_config": {
            "request_router_class": "berth.ray.request_router.BerthRequestRouter",
            "request_routing_stats_period_s": _STATE_PERIOD_SECONDS,
        },
        "max_constructor_retry_count": _MOST_FAILED_STARTS,
        "graceful_shutdown_wait_loop_s": 0.5,
        "graceful_shutdown_timeout_s": order.server.drain_seconds + 10,
        "logging_config": _QUIET,
        **hosting.deployment,
    }
    if shunned := replica.placement_group.excluded_nodes:
        selector = {"ray.io/node-id": f"!in({','.join(shunned)})"}
        options["placement_group_bundle_label_selector"] = [selector] * len(bundles)
    if not model.replica_bounds:
        return options | {"num_replicas": len(replicas)}
    usual = _USUAL_LOAD["cpu" if replica.device_backend.backend == "cpu" else "gpu"]
    least, most = model.replica_bounds
    scaling = {
        "min_replicas": least,
        "initial_replicas": max(1, least),  # so that a model that cannot start says so now
        "max_replicas": most,
        "target_ongoing_requests": max(1, min(usual, options["max_ongoing_requests"] // 2)),
    }
    return options | {"autoscaling_config": scaling | dict(hosting.autoscaling)}


def _unused_name(wish: str, taken: set[str]) -> str:
    """It becomes part of an actor's name and of a log file's."""
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", wish).strip("-.")[-60:] or "model"
    candidates = (stem if n == 1 else f"{stem}-{n}" for n in range(1, len(taken) + 2))
    name = next(name for name in candidates if name not in taken)
    taken.add(name)
    return name
