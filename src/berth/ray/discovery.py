"""Asks each node of a cluster for its devices and engines, and whether it can open the models."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from berth.config.precedence import merge_settings
from berth.config.recipes import Recipe
from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan
from berth.errors import BerthError, InputError
from berth.planner.cluster.nodes import Node
from berth.ray.internals import HEAD_RESOURCE, get_free_resources
from berth.ray.placement import NodeReport, RayNode, build_node, export_config, place_on_cluster


def plan_cluster(config: ServeConfig, *, only_free: bool = True) -> PreparedPlan:
    """Plan with the nodes' free resources or, without `only_free`, with their totals."""
    return place_on_cluster(config, _collect_reports(config, only_free))


def discover_nodes(config: ServeConfig) -> list[Node]:
    """Describe every node, with its total resources."""
    return [build_node(node, report) for node, report in _collect_reports(config, only_free=False)]


def _collect_reports(config: ServeConfig, only_free: bool) -> list[tuple[RayNode, NodeReport]]:
    nodes, config = _list_ray_nodes(only_free), export_config(config)
    # A model's runtime_env may hold its token or install its engine, so each one is asked apart.
    by_runtime_env: dict[str, list[Recipe]] = defaultdict(list)
    for recipe in config.recipes:
        setting = merge_settings(recipe.config_sources)[0].get("ray_options")
        by_runtime_env[json.dumps(setting.value.runtime_env if setting else {})].append(recipe)
    rounds = [
        _query_nodes(nodes, replace(config, recipes=tuple(recipes)), json.loads(runtime_env))
        for runtime_env, recipes in by_runtime_env.items()
    ]
    reports = []
    for node, *parts in zip(nodes, *rounds, strict=True):
        installs = {(i.engine, i.program): i for part in parts for i in part.installs}
        checkpoints = {name: found for part in parts for name, found in part.checkpoints.items()}
        reports.append((node, NodeReport(parts[0].inventory, (*installs.values(),), checkpoints)))
    return reports


def _list_ray_nodes(only_free: bool) -> list[RayNode]:
    """Return the live nodes, the head first. Each is named by its address, if that is unique."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    free = get_free_resources() if only_free else {}
    nodes_at_address = Counter(node["NodeManagerAddress"] for node in alive)
    nodes = []
    for node in alive:
        node_id, address, total = node["NodeID"], node["NodeManagerAddress"], node["Resources"]
        resources = {name: free.get(node_id, total).get(name, 0) for name in total}
        name = address if nodes_at_address[address] == 1 else f"{address}-{node_id[:6]}"
        nodes.append(RayNode(node_id, name, resources, HEAD_RESOURCE in total))
    return sorted(nodes, key=lambda node: (not node.is_head, node.name))


def _query_nodes(
    nodes: Sequence[RayNode], config: ServeConfig, runtime_env: Mapping[str, Any]
) -> list[NodeReport]:
    """Run `inspect_node` on every node at once."""
    own_version, pickled_config = version("berth"), ray.cloudpickle.dumps(config)

    # This is sent by value and refers to nothing of Berth's, so it runs even if Berth is missing.
    def run_on_node() -> Any:
        import importlib.metadata
        import pickle
        import sys

        try:  # Check the version first, since another one may have other modules.
            if (found := importlib.metadata.version("berth")) != own_version:
                return f"has Berth {found} in {sys.prefix}, but this machine has {own_version}"
            from berth.ray.placement import inspect_node
        except ImportError as error:
            return f"cannot import Berth in {sys.prefix} ({error})"
        return inspect_node(pickle.loads(pickled_config))

    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(run_on_node)
    calls = [
        task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
            runtime_env=dict(runtime_env) or None,
        ).remote()
        for node in nodes
    ]
    seconds, option = config.server.ray_seconds, "--ray-seconds"
    if runtime_env.keys() - {"env_vars"}:  # Ray may have to install packages first.
        seconds, option = config.server.start_seconds, "--start-seconds"
    deadline = time.monotonic() + seconds
    reports = []
    for node, call in zip(nodes, calls, strict=True):
        try:
            report = ray.get(call, timeout=max(0.1, deadline - time.monotonic()))
        except TimeoutError:
            raise BerthError(
                f"Node {node.name} did not answer in {seconds:g} s. Check it with `ray status`, "
                f"or raise {option}."
            ) from None
        except RayError as error:
            cause = getattr(error, "cause", None) or error
            error_type = InputError if isinstance(cause, InputError) else BerthError
            raise error_type(f"Node {node.name} could not be inspected: {cause}") from error
        if isinstance(report, str):
            raise InputError(
                f"Node {node.name} {report}. Install the same version of Berth, with its ray "
                "extra, beside Ray on every node."
            )
        reports.append(report)
    return reports
