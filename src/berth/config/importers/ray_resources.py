"""The fields of an LLMConfig that say CPU or GPU, and how much of each."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from berth.config.documents import DocumentNode
from berth.config.ray_options import ACCELERATOR_PREFIX
from berth.utils.text import sanitize_line

_STRATEGIES = ("PACK", "STRICT_PACK", "SPREAD", "STRICT_SPREAD")


@dataclass(frozen=True)
class DeviceRequirement:
    """What one field says of the kind of device."""

    field: str
    value: DocumentNode
    accelerator_type: str | None = None


@dataclass(frozen=True)
class ReplicaResources:
    """Of one replica. Its bundles are added up, and Berth lays them out again by node."""

    on_cpu: bool
    accelerator: DeviceRequirement | None  # None where a GPU is meant only because nothing was said
    threads: int | None
    gpus: int | None
    others: Mapping[str, float]
    one_node: bool
    warnings: tuple[str, ...]


def read_resources(
    config: Mapping[str, DocumentNode], actor: DocumentNode | None, ranks: int
) -> ReplicaResources:
    """`actor` is `ray_actor_options`, and `ranks` is TP x PP as the config gives it."""
    for_cpu: list[DeviceRequirement] = []
    for_gpu: list[DeviceRequirement] = []
    if value := config.get("use_cpu"):
        on_cpu = value.as_bool("use_cpu")
        (for_cpu if on_cpu else for_gpu).append(
            DeviceRequirement(f"use_cpu: {str(on_cpu).lower()}", value)
        )
    if (value := config.get("accelerator_type")) and (name := value.text("accelerator_type")):
        field = f"accelerator_type: {sanitize_line(name)}"
        if name.upper() == "CPU":
            for_cpu.append(DeviceRequirement(field, value))
        else:
            for_gpu.insert(0, DeviceRequirement(field, value, name))
    if (value := config.get("accelerator_config")) and (kind := _kind(value)):
        wish = DeviceRequirement(f"accelerator_config.kind: {kind}", value)
        (for_cpu if kind == "cpu" else for_gpu).append(wish)

    group = config.get("placement_group_config")
    total, strategy, warnings = _group(group, ranks) if group else (Counter[str](), "PACK", [])
    hints = [key for key in list(total) if key.startswith(ACCELERATOR_PREFIX) and total.pop(key)]
    if group and total["GPU"]:
        hint = hints[0].removeprefix(ACCELERATOR_PREFIX) if hints else None
        for_gpu.append(DeviceRequirement("the GPU in placement_group_config", group, hint))
    elif group and total:
        for_cpu.append(
            DeviceRequirement("placement_group_config, with no GPU in its bundles,", group)
        )
    if for_cpu and for_gpu:
        raise for_gpu[0].value.error(
            f"{for_cpu[0].field} means a CPU, and {for_gpu[0].field} means an accelerator. "
            "Remove one of them."
        )
    typed = [wish for wish in for_gpu if wish.accelerator_type]
    if len({wish.accelerator_type for wish in typed}) > 1:
        raise typed[1].value.error(
            f"{typed[0].field} and {typed[1].field} name different accelerators. Remove one."
        )
    if actor:
        total.update(_actor_resources(actor))
    gpus, cpus = total.pop("GPU", 0), total.pop("CPU", 0)
    if group and gpus != int(gpus):
        raise group.error("placement_group_config: Berth does not share a GPU. Give whole ones.")
    return ReplicaResources(
        on_cpu=bool(for_cpu),
        accelerator=next(iter(typed + for_gpu), None),
        threads=math.ceil(cpus) or None,
        gpus=int(gpus) or None,
        others={name: amount for name, amount in total.items() if amount},
        one_node=strategy == "STRICT_PACK",
        warnings=tuple(warnings),
    )


def read_amount(value: DocumentNode, key: str) -> float:
    try:
        if 0 <= (number := float(value.text(key))) < 2**60:
            return number
    except ValueError:
        pass
    raise value.error(f"{sanitize_line(key)} should be a number, from 0 up.")


def _kind(value: DocumentNode) -> str | None:
    section = value.section("accelerator_config", ("kind", "topology"))
    kind = section["kind"].text("kind").lower() if "kind" in section else None
    if "topology" in section or kind not in (None, "cpu", "gpu"):
        raise value.error("accelerator_config: Berth supports kind cpu or gpu, with no topology.")
    return kind


def _group(value: DocumentNode, ranks: int) -> tuple[Counter[str], str, list[str]]:
    keys = ("bundles", "bundle_per_worker", "strategy")
    section = value.section("placement_group_config", keys)
    if "bundles" in section and "bundle_per_worker" in section:
        raise value.error("placement_group_config takes bundles or bundle_per_worker, not both.")
    bundles = [section["bundle_per_worker"]] * ranks if "bundle_per_worker" in section else []
    if listed := section.get("bundles"):
        if not isinstance(listed.content, list):
            raise listed.error("bundles should be a list, such as [{CPU: 4}].")
        bundles = listed.content
    total = Counter[str]()
    for bundle in bundles:
        total.update(_amounts(bundle, "a bundle"))

    given = section.get("strategy")
    strategy = given.text("strategy").upper() if given else "PACK"
    warnings = []
    if given and strategy not in _STRATEGIES:
        raise given.error(f"strategy should be one of {', '.join(_STRATEGIES)}.")
    if given and "SPREAD" in strategy and len(bundles) > 1:
        packed = "Berth keeps a replica on as few nodes as hold it"
        if strategy == "STRICT_SPREAD":
            raise given.error(f"strategy: STRICT_SPREAD is not supported. {packed}.")
        warnings.append(f"{given.location}: strategy is SPREAD, but {packed}.")
    return total, strategy, warnings


def _amounts(value: DocumentNode, what: str) -> dict[str, float]:
    return {
        key.upper() if key.upper() in ("CPU", "GPU") else key: read_amount(each, key)
        for key, each in value.entries(what).items()
    }


def _actor_resources(actor: DocumentNode) -> dict[str, float]:
    section = actor.section("ray_actor_options", ("num_cpus", "memory", "resources"))
    amounts = _amounts(section["resources"], "resources") if "resources" in section else {}
    if any(key == "GPU" or key.startswith(ACCELERATOR_PREFIX) for key in amounts):
        raise actor.error("ray_actor_options: ask for GPUs in placement_group_config.")
    names = {"num_cpus": "CPU", "memory": "memory"}
    return amounts | {name: read_amount(section[k], k) for k, name in names.items() if k in section}
