"""Plans for a cluster from its nodes' reports, and then plans each replica again on its own node.

Nothing here imports Ray.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.precedence import ConfigSource, Priority, Setting
from berth.config.ray_options import ACCELERATOR_PREFIX
from berth.config.recipes import Recipe
from berth.config.serve_config import ServeConfig
from berth.controller import prepare
from berth.controller.prepare import PreparedPlan
from berth.engines.base import EngineInstall, ReplicaPlan
from berth.engines.registry import ADAPTERS
from berth.errors import BerthError, InputError
from berth.hardware.catalog import make_declared_devices
from berth.hardware.inventory import Device, Inventory
from berth.planner.cluster.nodes import Node, limit_inventory
from berth.planner.cluster.planning import make_cluster_plan
from berth.planner.inputs import Machine
from berth.planner.planning import make_plan
from berth.utils.units import pluralize

_RAY_BACKENDS = ("cuda", "rocm", "xpu", "metal")  # Ray manages one vendor's GPUs on each node.
# The cluster's plan has already acted on these settings, so a single replica must not.
_CLUSTER_SETTINGS = ("device", "exclude_device", "spread", "min_replicas", "max_replicas")


@dataclass(frozen=True)
class NodeReport:
    """What Berth finds on a node."""

    inventory: Inventory
    installs: tuple[EngineInstall, ...]
    checkpoints: Mapping[str, Checkpoint | str]  # by model name; a string says why it is missing


@dataclass(frozen=True)
class RayNode:
    """A node as Ray lists it."""

    id: str
    name: str
    resources: Mapping[str, float]
    is_head: bool

    @property
    def can_run_replicas(self) -> bool:
        return bool(self.resources.get("CPU") or self.resources.get("GPU"))

    @property
    def accelerator_type(self) -> str | None:
        names = (name for name in self.resources if name.startswith(ACCELERATOR_PREFIX))
        return next((name.removeprefix(ACCELERATOR_PREFIX) for name in names), None)


def export_config(config: ServeConfig) -> ServeConfig:
    """Prepare a config for another node: absolute paths, no keys, and only --env-file variables."""
    added = {name: value for name, value in config.environ.items() if os.environ.get(name) != value}
    server = replace(config.server, api_key=(), admin_key=None)
    recipes = tuple(map(_with_absolute_paths, config.recipes))
    return ServeConfig(recipes, server, added, config.trusts_files)


def import_config(config: ServeConfig) -> ServeConfig:
    """Complete an exported config with this node's environment."""
    return replace(config, environ={**os.environ, **config.environ})


def _with_absolute_paths(recipe: Recipe) -> Recipe:
    def absolute(path: str) -> str:
        return os.path.abspath(path) if os.path.exists(path) else path  # noqa: PTH100, PTH110

    sources = []
    for source in recipe.config_sources:
        if paths := source.settings.get("engine_path"):
            paths = replace(paths, value=tuple(map(absolute, paths.value)))
            source = replace(source, settings={**source.settings, "engine_path": paths})
        if draft := source.settings.get("draft"):
            draft = replace(draft, value=absolute(draft.value))
            source = replace(source, settings={**source.settings, "draft": draft})
        sources.append(source)
    recipe = replace(recipe, source=absolute(recipe.source), config_sources=tuple(sources))
    return replace(recipe, projector=recipe.projector and absolute(recipe.projector))


def inspect_node(exported: ServeConfig) -> NodeReport:
    """Report on the node that this runs on."""
    config = import_config(exported)
    checkpoints: dict[str, Checkpoint | str] = {}
    for recipe in (recipe for recipe in config.recipes if recipe.source):
        try:
            checkpoints[recipe.names[0]] = prepare.resolve_checkpoint(recipe)
        except BerthError as error:
            checkpoints[recipe.names[0]] = str(error)
    opened = [found for found in checkpoints.values() if isinstance(found, Checkpoint)]
    machine = prepare.discover_machine(config, opened, skip_missing_paths=True)
    return NodeReport(machine.inventory, tuple(machine.installs), checkpoints)


def build_node(node: RayNode, report: NodeReport) -> Node:
    """Describe a node to the planner, limited to the resources that Ray may hand out.

    Ray assigns whole GPUs and chooses which, so each counts as empty and as the node's smallest.
    """
    resources, accelerator_type = node.resources, node.accelerator_type
    num_gpus, gpus = int(resources.get("GPU", 0)), _find_ray_gpus(report.inventory.devices)
    warnings = [f"{node.name}: {warning}" for warning in report.inventory.warnings]
    if len(gpus) < num_gpus:
        gpus = make_declared_devices(accelerator_type, [str(index) for index in range(num_gpus)])
        warnings.append(
            f"{node.name} declares {pluralize(num_gpus, 'GPU')} that Berth cannot find. Each is "
            f"assumed to be {gpus[0].name} with {gpus[0].memory_bytes / 2**30:.0f} GiB."
        )
    devices = []
    for gpu in gpus[:num_gpus]:
        smallest = min(gpus, key=lambda other: other.memory_bytes)
        size = smallest.memory_bytes
        gpu = replace(gpu, name=smallest.name, memory_bytes=size, free_bytes=size)
        if accelerator_type:
            gpu = replace(gpu, other_names=(*gpu.other_names, accelerator_type))
        devices.append(gpu)
    cpu = report.inventory.cpu
    cores = max(1, min(cpu.cores, int(resources.get("CPU", 0))))
    free_bytes = min(cpu.memory_bytes, int(resources.get("memory", cpu.free_bytes)))
    cpu = replace(cpu, cores=cores, free_bytes=free_bytes, nodes=())
    inventory = Inventory(cpu, tuple(devices), warnings=tuple(warnings))
    return Node(
        node.id, node.name, inventory, report.installs, resources, accelerator_type, node.is_head
    )


def _find_ray_gpus(devices: Sequence[Device]) -> list[Device]:
    """Return the devices that Ray counts as this node's GPUs."""
    for backend in _RAY_BACKENDS:
        if gpus := [device for device in devices if device.backend == backend]:
            return [gpu for gpu in gpus if not gpu.integrated] or gpus
    return []


def place_on_cluster(
    config: ServeConfig, reports: Sequence[tuple[RayNode, NodeReport]]
) -> PreparedPlan:
    """Plan every model across the nodes."""
    if config.server.max_loaded:
        raise InputError(
            "On Ray, models are not swapped in and out. In place of --max-loaded, give "
            "--min-replicas 0 and --max-replicas."
        )
    nodes = [build_node(node, report) for node, report in reports]
    workers = [pair for pair in reports if pair[0].can_run_replicas] or reports
    checkpoints = [_find_checkpoint(recipe.names[0], workers) for recipe in config.recipes]
    machines = [Machine(node.inventory, node.builds, ADAPTERS) for node in nodes]
    models = prepare.configure_models(config, checkpoints, machines, is_local=False)
    plan = make_cluster_plan([model.request for model in models], nodes, ADAPTERS)
    return prepare.build_commands(models, plan, [each for node in nodes for each in node.builds])


def _find_checkpoint(name: str, reports: Sequence[tuple[RayNode, NodeReport]]) -> Checkpoint:
    """Return a model's checkpoint, provided that every one of the nodes can open it."""
    found = {node.name: report.checkpoints[name] for node, report in reports}
    if missing := [node_name for node_name, each in found.items() if isinstance(each, str)]:
        others = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise InputError(
            f"Node {missing[0]}{others} cannot open {name}: {found[missing[0]]}\n"
            "Each node needs the model: at the same path, in its cache, or from the hub."
        )
    return next(each for each in found.values() if isinstance(each, Checkpoint))


def config_for_replica(config: ServeConfig, model_index: int, plan: ReplicaPlan) -> ServeConfig:
    """Return the config of one replica, fixed to the choices that the cluster's plan has made."""
    assert plan.placement_group
    choices = {
        "engine": plan.engine,
        "device": ("cpu",) if plan.backend == "cpu" else ("gpu",),
        "backend": plan.backend,
        "replicas": 1,
        "concurrency": plan.placement_group.contexts,
        "tensor_parallel": plan.parallel.tensor,
        "pipeline_parallel": plan.parallel.pipeline,
        "context": plan.context,
        "threads": plan.threads,
    }
    recipe, sources = config.recipes[model_index], []
    for source in recipe.config_sources:
        kept = {key: s for key, s in source.settings.items() if key not in _CLUSTER_SETTINGS}
        sources.append(replace(source, settings=kept))
    fixed = {key: Setting(value, "the plan") for key, value in choices.items()}
    sources.append(ConfigSource(Priority.COMMAND_LINE, fixed))
    return replace(config, recipes=(replace(recipe, config_sources=tuple(sources)),))


def place_replica(config: ServeConfig, plan: ReplicaPlan, gpu_ids: Sequence[str]) -> PreparedPlan:
    """Plan one replica on the node that Ray chose, under the GPU visibility mask that Ray set.

    `config` comes from `config_for_replica`, and `plan` is the replica in the cluster's plan.
    """
    group = plan.placement_group
    assert group
    checkpoints = [prepare.resolve_checkpoint(config.recipes[0])]
    machine = prepare.discover_machine(config, checkpoints, skip_missing_paths=True)
    gpus = _assigned_gpus(machine.inventory, plan, gpu_ids)
    inventory = replace(machine.inventory, devices=tuple(gpus), hidden=())
    inventory = limit_inventory(inventory, plan.threads, group.memory_bytes)
    machine = replace(machine, inventory=inventory)
    models = prepare.configure_models(config, checkpoints, [machine], is_local=True)
    local_plan = make_plan([models[0].request], machine)
    (model,) = local_plan.models
    model = replace(model, replicas=(replace(model.replicas[0], placement_group=group),))
    return prepare.build_commands(models, replace(local_plan, models=(model,)), machine.installs)


def _assigned_gpus(inventory: Inventory, plan: ReplicaPlan, gpu_ids: Sequence[str]) -> list[Device]:
    if plan.spans_nodes:  # The engine's workers get their GPUs from Ray themselves.
        return [replace(gpu, id=f"{gpu.backend}:{rank}") for rank, gpu in enumerate(plan.devices)]
    visible = _find_ray_gpus(inventory.devices) if gpu_ids else []
    if len(visible) == len(gpu_ids):
        return visible
    # Berth cannot see what Ray assigned, so it keeps the planned GPUs under Ray's ids. Those are
    # UUIDs if Ray's own visibility mask was.
    gpus = []
    for rank, (gpu, gpu_id) in enumerate(zip(plan.devices, gpu_ids, strict=True)):
        index = int(gpu_id) if gpu_id.isdecimal() else rank
        gpus.append(replace(gpu, id=f"{gpu.backend}:{index}", mask_entry=gpu_id))
    return gpus
