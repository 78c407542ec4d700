"""Writes the reasons and the refusal that are specific to a cluster."""

from collections.abc import Iterator, Sequence

from berth.planner.cluster.nodes import Node
from berth.planner.cluster.options import ModelNodeOptions
from berth.planner.cluster.packing import Packing
from berth.planner.plan import DoesNotFitError, Message
from berth.utils.units import pluralize


def explain_replicas(model: ModelNodeOptions, packing: Packing) -> Iterator[Message]:
    """Explains the number and the size of a model's replicas."""
    config, slots = model.request.config, packing.slots[model]
    count, option = pluralize(len(slots), "replica"), slots[0].option
    if config.max_replicas:
        text = f"Ray adds and removes replicas as the load changes. There is room for {count}."
        yield Message("autoscaling", text)
    elif config.replicas:
        yield Message("replicas_requested", f"The model has {count}, as requested.")
    else:
        yield Message("replicas_fill_devices", f"The model has {count}, which is as many as fit.")
    if option.node_count > 1:
        yield Message(
            "spans_nodes",
            f"The model does not fit on one node, so each replica spans {option.node_count} nodes. "
            "It runs under the engine's Ray executor, which takes one bundle for each GPU.",
        )
    if not option.gpu_count and not config.threads:
        yield Message(
            "uniform_threads",
            f"Every replica has {pluralize(slots[0].threads, 'thread')}, so that Ray can move any "
            "of them to any node. Use --threads to change the number.",
        )
    text = "Ray picks the nodes and GPUs, and each replica is sized again on the node that it gets."
    yield Message("ray_places_replicas", text)


def explain_unused_nodes(
    models: Sequence[ModelNodeOptions], packing: Packing, nodes: Sequence[Node]
) -> dict[str, Message]:
    """Gives a clause for each unused GPU, and for each unused node that has no GPUs."""
    slots = [slot for model in models for slot in packing.initial_slots(model)]
    used = {(node, "cpu") for slot in slots for node in slot.gpus}
    used |= {(node, gpu.id) for slot in slots for node, gpus in slot.gpus.items() for gpu in gpus}
    unused = {}
    for node in nodes:
        why = Message("not_needed", "no more replicas were requested, or no more fit")
        if all(node in model.rejected for model in models):
            why = Message("unsuitable_node", "none of the models can run on this node")
        for device_id in [device.id for device in node.inventory.devices] or ["cpu"]:
            if (node, device_id) not in used:
                unused[f"{node.name}/{device_id}"] = why
    return unused


def explain_too_small(packing: Packing, nodes: Sequence[Node]) -> DoesNotFitError:
    """Builds the error for a packing in which a model did not get its minimum of replicas."""
    model = packing.unplaced
    assert model
    needs = pluralize(model.request.config.threads or 1, "CPU")
    if gpu_count := model.options[0].gpu_count:
        needs = f"{pluralize(gpu_count, 'GPU')} and {needs}"
    cpus = int(sum(node.resources.get("CPU", 0) for node in nodes))
    gpus = sum(len(node.inventory.devices) for node in nodes)
    has_others = any(slots for other, slots in packing.slots.items() if other is not model)
    text = (
        f"The cluster is too small. Model {model.request.name!r} needs "
        f"{pluralize(model.min_replicas, 'replica')}, and there is room for "
        f"{len(packing.slots[model])}{' beside the other models' if has_others else ''}. Each "
        f"replica needs at least {needs} on one node, and the cluster has {pluralize(cpus, 'CPU')} "
        f"and {pluralize(gpus, 'GPU')} free on {pluralize(len(nodes), 'node')}. Add a node, or "
        "ask for fewer replicas or threads."
    )
    if model.rejected:
        node, why = next(iter(model.rejected.items()))
        text += f"\nThe model cannot run on {node.name}: {why}"
    return DoesNotFitError(text, code="cluster_too_small")
