"""Asks each node what it has, and whether it can open the models."""

import json
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import ray
from ray._private.state import available_resources_per_node  # a DeveloperAPI
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.precedence import merge_settings
from berth.config.recipes import Recipe
from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan, machine_for, resolve_checkpoint
from berth.errors import BerthError, InputError
from berth.planner.cluster.nodes import Node
from berth.ray.placement import NodeReport, RayNode, build_node, place_on_cluster

HEAD_RESOURCE = "node:__internal_head__"


def plan_cluster(order: ServeConfig, *, only_free: bool = True) -> PreparedPlan:
    return place_on_cluster(order, _survey(order, only_free))


def cluster_nodes(order: ServeConfig) -> list[Node]:
    return [build_node(*report) for report in _survey(order, only_free=False)]


def portable(order: ServeConfig) -> ServeConfig:
    """For another process: with whole paths, and only the variables that files have added."""

    def whole(path: str) -> str:
        return os.path.abspath(path) if os.path.exists(path) else path  # noqa: PTH100, PTH110

    def anchored(recipe: Recipe) -> Recipe:
        layers = []
        for layer in recipe.config_sources:
            if paths := layer.settings.get("engine_path"):
                paths = replace(paths, value=tuple(map(whole, paths.value)))
                layer = replace(layer, settings={**layer.settings, "engine_path": paths})
            layers.append(layer)
        projector = recipe.projector and whole(recipe.projector)
        return replace(
            recipe, source=whole(recipe.source), projector=projector, config_sources=(*layers,)
        )

    added = {name: value for name, value in order.environ.items() if os.environ.get(name) != value}
    service = replace(order.server, api_key=(), admin_key=None)
    return ServeConfig(tuple(map(anchored, order.recipes)), service, added, order.trusts_files)


def arrived(order: ServeConfig) -> ServeConfig:
    """A portable order, in the process that it was sent to."""
    return replace(order, environ={**os.environ, **order.environ})


def examine(order: ServeConfig) -> NodeReport:
    """Runs on the node."""
    order = arrived(order)
    sources: dict[str, Checkpoint | str] = {}
    for recipe in (recipe for recipe in order.recipes if recipe.source):
        try:
            sources[recipe.names[0]] = resolve_checkpoint(recipe)
        except BerthError as error:
            sources[recipe.names[0]] = str(error)
    opened = [source for source in sources.values() if isinstance(source, Checkpoint)]
    inventory, builds = machine_for(order, opened, lenient=True)
    return NodeReport(inventory, tuple(builds), sources)


def _survey(order: ServeConfig, only_free: bool) -> list[tuple[RayNode, NodeReport]]:
    members, order = _members(only_free), portable(order)
    # A model's runtime_env may hold its token, or install its engine.
    groups: dict[str, list[Recipe]] = {}
    for recipe in order.recipes:
        hosting = merge_settings(recipe.config_sources)[0].get("hosting")
        groups.setdefault(json.dumps(hosting.value.runtime_env if hosting else {}), []).append(
            recipe
        )
    rounds = [
        _ask(members, replace(order, recipes=tuple(recipes)), json.loads(runtime_env))
        for runtime_env, recipes in groups.items()
    ]
    reports = []
    for member, *parts in zip(members, *rounds, strict=True):
        builds = {(b.engine, b.program): b for part in parts for b in part.builds}
        sources = {name: source for part in parts for name, source in part.sources.items()}
        reports.append((member, NodeReport(parts[0].inventory, tuple(builds.values()), sources)))
    return reports


def _members(only_free: bool) -> list[RayNode]:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    free = available_resources_per_node() if only_free else {}
    sharing = Counter(node["NodeManagerAddress"] for node in nodes)
    members = []
    for node in nodes:
        node_id, address, total = node["NodeID"], node["NodeManagerAddress"], node["Resources"]
        resources = {name: free.get(node_id, total).get(name, 0) for name in total}
        name = address if sharing[address] == 1 else f"{address}-{node_id[:6]}"
        members.append(RayNode(node_id, name, resources, HEAD_RESOURCE in total))
    return sorted(members, key=lambda member: (not member.is_head, member.name))


def _ask(
    members: Sequence[RayNode], order: ServeConfig, runtime_env: Mapping[str, Any]
) -> list[NodeReport]:
    own_version, packed = version("berth"), ray.cloudpickle.dumps(order)

    # Sent by value, with nothing of Berth's in it, so that it runs where Berth is missing.
    def on_node() -> Any:
        import importlib.metadata
        import pickle
        import sys

        try:
            from berth.ray.discovery import examine

            if (found := importlib.metadata.version("berth")) != own_version:
                return f"has Berth {found} in {sys.prefix}, and this is {own_version}"
        except ImportError as error:
            return f"cannot import Berth in {sys.prefix} ({error})"
        return examine(pickle.loads(packed))

    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(on_node)
    answers = [
        task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(member.id, soft=False),
            runtime_env=dict(runtime_env) or None,
        ).remote()
        for member in members
    ]
    service = order.server
    installs = runtime_env.keys() - {"env_vars"}
    seconds = service.start_seconds if installs else service.ray_seconds
    deadline = time.monotonic() + seconds
    findings = []
    for member, answer in zip(members, answers, strict=True):
        try:
            found = ray.get(answer, timeout=max(0.1, deadline - time.monotonic()))
        except TimeoutError:
            raise BerthError(
                f"Node {member.name} did not answer in {seconds:g} s. `ray status` shows its "
                f"state, and --{'start' if installs else 'ray'}-seconds waits longer."
            ) from None
        except RayError as error:
            cause = getattr(error, "cause", None) or error
            kind = InputError if isinstance(cause, InputError) else BerthError
            raise kind(f"Node {member.name} could not be examined: {cause}") from error
        if isinstance(found, str):
            raise InputError(
                f"Node {member.name} {found}. Install the same Berth, with its ray extra, beside "
                "Ray on every node."
            )
        findings.append(found)
    return findings
