"""Finds the ways in which one replica of a model could run on a cluster's nodes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from berth.engines.base import EngineAdapter
from berth.errors import InputError
from berth.planner.allocation import allocate_longest_contexts
from berth.planner.candidates import ModelCandidates
from berth.planner.cluster.nodes import (
    Node,
    NodeGroup,
    describe_group,
    merge_inventories,
    node_as_machine,
)
from berth.planner.engine_choice import retarget
from berth.planner.explain.refusal import explain_refusal
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.memory_pool import ReplicaPlacement
from berth.planner.messages import DoesNotFitError
from berth.utils.units import ceil_div

_MAX_NODES_PER_REPLICA = 16
_MAX_GROUPS_EXPLAINED = 3


@dataclass(frozen=True, eq=False)
class NodeOption:
    """One way to run a replica on a group of interchangeable nodes."""

    nodes: NodeGroup
    engine: EngineAdapter
    replica: ReplicaPlacement
    node_count: int = 1  # how many nodes one replica spans

    @property
    def gpu_count(self) -> int:
        return 0 if self.replica.on_cpu else len(self.replica.devices)


@dataclass(frozen=True, eq=False)
class ModelOptions:
    """A model, and the places in the cluster where its replicas can run."""

    request: ModelRequest
    options: tuple[NodeOption, ...]  # the best first; either all on GPUs or all on CPUs
    rejected: Mapping[Node, str]  # why the model cannot run on each other node
    warnings: tuple[str, ...]

    @property
    def min_replicas(self) -> int:
        """At least 1, since a model that scales to zero still needs room for one replica."""
        return self.request.config.replicas or self.request.config.min_replicas or 1

    @property
    def max_replicas(self) -> int | None:
        return self.request.config.replicas or self.request.config.max_replicas


def request_one_replica(request: ModelRequest, contexts: int) -> ModelRequest:
    """Returns a request for a single replica that holds `contexts` full contexts."""
    concurrency = contexts if contexts > 1 else None
    return request.with_config(
        replicas=1, min_replicas=None, max_replicas=None, concurrency=concurrency
    )


def find_options(
    request: ModelRequest,
    contexts: int,
    groups: Sequence[NodeGroup],
    adapters: Mapping[str, EngineAdapter],
) -> ModelOptions:
    """Plans one replica of `contexts` on each group. Raises DoesNotFitError if it fits on none."""
    single = request_one_replica(request, contexts)
    machines = {group: node_as_machine(group[0], adapters) for group in groups}
    models: dict[NodeGroup, ModelCandidates] = {}
    problems: dict[NodeGroup, str] = {}
    for group, machine in machines.items():
        try:
            models[group] = _find_candidates(single, group[0], machine)
        except InputError as error:
            problems[group] = str(error)
    # As on one machine, CPUs are used only if no GPU can be.
    on_gpus = {group: model.without_cpu() for group, model in models.items() if model.has_gpus}
    models = on_gpus or models

    options = [
        NodeOption(group, model.engine, replica)
        for group, model in models.items()
        if (replica := _place_replica(model, machines[group]))
    ]
    if not options:
        for group, model in on_gpus.items():
            options += _span_nodes(replace(single, engine=model.engine), group, machines[group])
    if not options:
        raise _explain_no_fit(single, machines, models, problems)

    # A model has one engine and one context length, whichever replica a request reaches. If the
    # nodes chose different engines, one that is built for clusters wins.
    best = max(
        options, key=lambda o: (o.engine.capabilities.multi_node, o.replica.capacity.context)
    )
    context = best.replica.capacity.context
    options = [
        o for o in options if (o.engine, o.replica.capacity.context) == (best.engine, context)
    ]
    options.sort(
        key=lambda o: (
            o.node_count,
            o.gpu_count,
            len(o.nodes[0].inventory.devices),
            o.nodes[0].is_head,
        )
    )
    mismatch = f"The node cannot hold a context of {context:,} tokens on {best.engine.title}."
    rejected = {
        node: problems.get(group, mismatch)
        for group in groups
        if all(option.nodes is not group for option in options)
        for node in group
    }
    warnings = tuple(warning for model in models.values() for warning in model.warnings)
    return ModelOptions(request, tuple(options), rejected, warnings)


def _find_candidates(request: ModelRequest, node: Node, machine: Machine) -> ModelCandidates:
    for resource in request.config.ray_options.resources:
        if resource not in node.resources:
            raise InputError(f"The node does not have the resource {resource!r}.")
    model = ModelCandidates(retarget(request, machine), machine)
    if 0 < len(model.gpu_kinds) < len(node.inventory.devices):
        raise InputError(
            "On a cluster, Ray picks the GPUs within a node, so --device and --exclude-device can "
            "only name types of GPU. To hide a GPU from Ray, start its node with "
            "CUDA_VISIBLE_DEVICES."
        )
    return model


def _place_replica(model: ModelCandidates, machine: Machine) -> ReplicaPlacement | None:
    allocation = allocate_longest_contexts([model], machine.inventory)
    return None if allocation.unplaced else allocation.placements[0].replicas[0]


def _span_nodes(request: ModelRequest, group: NodeGroup, machine: Machine) -> Iterator[NodeOption]:
    """Yields the option that spreads one replica over the fewest nodes, if there is one."""
    config, gpus_per_node = request.config, len(machine.inventory.devices)
    if not request.engine.capabilities.multi_node or config.ray_options.single_node:
        return
    for count in range(2, min(len(group), _MAX_NODES_PER_REPLICA) + 1):
        merged = replace(machine, inventory=merge_inventories(group[:count]))
        attempts = [request]
        if not config.tensor_parallel and not config.pipeline_parallel:
            # The network is slow, so first try one pipeline stage on each node.
            attempts.insert(
                0, request.with_config(tensor_parallel=gpus_per_node, pipeline_parallel=count)
            )
        for attempt in attempts:
            try:
                replica = _place_replica(ModelCandidates(attempt, merged), merged)
            except InputError:  # the model cannot be divided that way
                continue
            if replica:
                node_count = ceil_div(len(replica.devices), gpus_per_node)
                yield NodeOption(group, request.engine, replica, node_count)
                return


def _explain_no_fit(
    request: ModelRequest,
    machines: Mapping[NodeGroup, Machine],
    models: Mapping[NodeGroup, ModelCandidates],
    problems: Mapping[NodeGroup, str],
) -> DoesNotFitError:
    """Builds an error that gives the reasons for the most promising groups of nodes."""
    groups = sorted(machines, key=lambda g: (g not in models, -len(g[0].inventory.devices)))
    groups_by_reason: dict[str, NodeGroup] = {}
    for group in groups[:_MAX_GROUPS_EXPLAINED]:
        if group in models:
            allocation = allocate_longest_contexts([models[group]], group[0].inventory)
            groups_by_reason.setdefault(
                str(explain_refusal(allocation, [request], machines[group])), group
            )
        elif group in problems:
            groups_by_reason.setdefault(problems[group], group)
    lines = [f"Model {request.name!r} does not fit on any node of this cluster."]
    lines += [f"On {describe_group(group)}: {why}" for why, group in groups_by_reason.items()]
    return DoesNotFitError("\n".join(lines), code="no_suitable_node")
