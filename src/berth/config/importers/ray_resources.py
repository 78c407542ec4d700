"""Reads the fields of an `LLMConfig` that choose between CPU and GPU, and how much of each."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from berth.config.documents import DocumentNode, Section
from berth.config.ray_options import ACCELERATOR_PREFIX
from berth.config.syntax import SWITCH
from berth.utils.text import sanitize_line

_STRATEGIES = ("PACK", "STRICT_PACK", "SPREAD", "STRICT_SPREAD")
_ACTOR_RESOURCES = {"num_cpus": "CPU", "memory": "memory"}


@dataclass(frozen=True)
class DeviceRequirement:
    """The kind of device that one field of the config asks for."""

    description: str
    """The field and its value, as errors quote them."""
    node: DocumentNode
    is_cpu: bool
    accelerator_type: str | None = None


@dataclass(frozen=True)
class ReplicaResources:
    """The resources of one replica. Its bundles are summed, because Berth lays them out anew."""

    device: DeviceRequirement | None
    """None means that the config does not say, and then Ray Serve LLM uses a GPU."""
    num_cpus: int
    num_gpus: int
    custom: Mapping[str, float]
    single_node: bool


def read_resources(
    config: Section, actor_options: DocumentNode | None, world_size: int, warnings: list[str]
) -> ReplicaResources:
    """Read a replica's resources. `world_size` is the tensor times the pipeline parallel size."""
    requirements = _read_device_fields(config)
    totals, single_node = Counter[str](), False
    if group := config.get("placement_group_config"):
        totals, single_node = _read_placement_group(group, world_size, warnings)
        # A bundle selects a type of GPU with a tiny amount of a resource that is named for it.
        type_keys = [k for k in list(totals) if k.startswith(ACCELERATOR_PREFIX) and totals.pop(k)]
        if totals["GPU"]:
            gpu_type = type_keys[0].removeprefix(ACCELERATOR_PREFIX) if type_keys else None
            description = "the GPU in placement_group_config"
            requirements.append(DeviceRequirement(description, group, False, gpu_type))
        elif totals:
            description = "placement_group_config, with no GPU in its bundles,"
            requirements.append(DeviceRequirement(description, group, is_cpu=True))
    device = _choose_requirement(requirements)
    if actor_options:
        totals.update(_read_actor_options(actor_options))
    num_gpus, num_cpus = totals.pop("GPU", 0), totals.pop("CPU", 0)
    if group and num_gpus != int(num_gpus):
        problem = "placement_group_config asks to share a GPU. Berth needs whole GPUs."
        raise group.error(problem, "unsupported_setting")
    custom = {name: amount for name, amount in totals.items() if amount}
    return ReplicaResources(device, math.ceil(num_cpus), int(num_gpus), custom, single_node)


def read_amount(node: DocumentNode, key: str) -> float:
    """Read a number that may be fractional but not negative."""
    with contextlib.suppress(ValueError):
        if 0 <= (amount := float(node.as_text(key))) < 2**60:
            return amount
    raise node.error(f"{sanitize_line(key)} must be a number, 0 or more.", "invalid_value")


def _read_device_fields(config: Section) -> list[DeviceRequirement]:
    requirements = []
    if (node := config.get("accelerator_type")) and (name := node.as_text("accelerator_type")):
        description, is_cpu = f"accelerator_type: {sanitize_line(name)}", name.upper() == "CPU"
        requirements.append(DeviceRequirement(description, node, is_cpu, None if is_cpu else name))
    if node := config.get("use_cpu"):
        is_cpu = node.parse("use_cpu", SWITCH)
        requirements.append(DeviceRequirement(f"use_cpu: {str(is_cpu).lower()}", node, is_cpu))
    if node := config.get("accelerator_config"):
        section = node.as_section("accelerator_config", ("kind", "topology"))
        kind = section["kind"].as_text("kind").lower() if "kind" in section else None
        if "topology" in section or kind not in (None, "cpu", "gpu"):
            problem = "accelerator_config must have kind cpu or gpu, and no topology."
            raise node.error(problem, "unsupported_setting")
        if kind:
            description = f"accelerator_config.kind: {kind}"
            requirements.append(DeviceRequirement(description, node, kind == "cpu"))
    return requirements


def _choose_requirement(requirements: list[DeviceRequirement]) -> DeviceRequirement | None:
    """Return the most specific requirement, after checking that they all agree."""
    cpu = [requirement for requirement in requirements if requirement.is_cpu]
    gpu = [requirement for requirement in requirements if not requirement.is_cpu]
    typed = [requirement for requirement in gpu if requirement.accelerator_type]
    if cpu and gpu:
        problem = f"{cpu[0].description} asks for a CPU, but {gpu[0].description} asks for a GPU."
        raise gpu[0].node.error(f"{problem} Remove one of them.", "conflicting_options")
    if len({requirement.accelerator_type for requirement in typed}) > 1:
        problem = f"{typed[0].description} and {typed[1].description} name different accelerators."
        raise typed[1].node.error(f"{problem} Remove one of them.", "conflicting_options")
    return next(iter(typed or requirements), None)


def _read_placement_group(
    node: DocumentNode, world_size: int, warnings: list[str]
) -> tuple[Counter[str], bool]:
    """Return the sum of the bundles, and whether they must all be on one node."""
    keys = ("bundles", "bundle_per_worker", "strategy")
    section = node.as_section("placement_group_config", keys)
    if "bundles" in section and "bundle_per_worker" in section:
        problem = "placement_group_config takes bundles or bundle_per_worker, not both."
        raise node.error(problem, "conflicting_options")
    bundles = [section["bundle_per_worker"]] * world_size if "bundle_per_worker" in section else []
    if bundle_list := section.get("bundles"):
        if not isinstance(bundle_list.content, list):
            raise bundle_list.error("bundles must be a list, such as [{CPU: 4}].")
        bundles = bundle_list.content
    totals = Counter[str]()
    for bundle in bundles:
        totals.update(_read_amounts(bundle, "A bundle"))

    if not (strategy_node := section.get("strategy")):
        return totals, False
    if (strategy := strategy_node.as_text("strategy").upper()) not in _STRATEGIES:
        problem = f"strategy must be one of {', '.join(_STRATEGIES)}."
        raise strategy_node.error(problem, "invalid_value")
    if "SPREAD" in strategy and len(bundles) > 1:
        problem = f"strategy is {strategy}, but Berth packs a replica onto as few nodes as it can."
        if strategy == "STRICT_SPREAD":
            raise strategy_node.error(f"{problem} Use PACK.", "unsupported_setting")
        warnings.append(f"{strategy_node.location}: {problem}")
    return totals, strategy == "STRICT_PACK"


def _read_amounts(node: DocumentNode, name: str) -> dict[str, float]:
    return {
        key.upper() if key.upper() in ("CPU", "GPU") else key: read_amount(value, key)
        for key, value in node.as_mapping(name).items()
    }


def _read_actor_options(node: DocumentNode) -> dict[str, float]:
    section = node.as_section("ray_actor_options", (*_ACTOR_RESOURCES, "resources"))
    amounts = _read_amounts(section.pop("resources"), "resources") if "resources" in section else {}
    if any(key == "GPU" or key.startswith(ACCELERATOR_PREFIX) for key in amounts):
        problem = "ray_actor_options may not ask for GPUs. Use placement_group_config."
        raise node.error(problem, "unsupported_setting")
    return amounts | {_ACTOR_RESOURCES[k]: read_amount(value, k) for k, value in section.items()}
