"""`berth devices`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

import berth
from berth.cli.shared import AsJson, EnginePaths, suppress_stdout
from berth.hardware.inventory import Device, Inventory
from berth.utils.text import format_table, sanitize_line
from berth.utils.units import format_ranges, format_size, pluralize

if TYPE_CHECKING:
    from berth.planner.cluster.nodes import Node


def devices(
    as_json: AsJson = False,
    engine_paths: EnginePaths = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="auto|ADDRESS", envvar="BERTH_RAY", help="A Ray cluster's nodes."),
    ] = None,
) -> None:
    """List the processors here, under every name that they go by."""
    if ray is None:
        inventory = berth.devices(engine_path=engine_paths)
        print(json.dumps(inventory.to_json(), indent=2) if as_json else _listing(inventory))
        return
    with suppress_stdout():
        nodes = berth.nodes(ray, engine_path=engine_paths)
    if as_json:
        print(json.dumps({"nodes": [node.to_json() for node in nodes]}, indent=2))
    else:
        print("\n\n".join(f"{_heading(node)}\n{_listing(node.inventory)}" for node in nodes))


def _heading(node: "Node") -> str:
    offered = [pluralize(int(node.resources.get(kind, 0)), kind) for kind in ("CPU", "GPU")]
    kind = f" of type {sanitize_line(node.accelerator_type)}" if node.accelerator_type else ""
    return (
        f"{'Head' if node.is_head else 'Node'} {node.name} gives Ray {' and '.join(offered)}{kind}."
    )


def _listing(inventory: Inventory) -> str:
    cpu = inventory.cpu
    about = ", ".join([pluralize(cpu.cores, "core"), *cpu.instruction_sets])
    rows = [
        ["Device", "Also called", "Product", "Memory", "Free", ""],
        ["cpu", "", cpu.name, format_size(cpu.memory_bytes), format_size(cpu.free_bytes), about],
    ]
    for node in cpu.nodes if len(cpu.nodes) > 1 else ():
        sizes = [format_size(node.memory_bytes), format_size(node.free_bytes)]
        rows.append(["", "", f"NUMA node {node.id}", *sizes, f"CPUs {format_ranges(node.cpus)}"])
    for device in inventory.devices:
        sizes = [format_size(device.memory_bytes), format_size(device.free_bytes)]
        aliases = ", ".join(device.aliases)
        rows.append([device.id, aliases, device.name, *sizes, _about(device, inventory)])
    notes = [f"Hidden: {d.id} ({d.name}): {d.hidden_by}." for d in inventory.hidden]
    notes += [f"WARNING: {warning}" for warning in inventory.warnings]
    return "\n".join(
        [*format_table(rows, right_aligned=(3, 4)), *[""] * bool(notes), *map(sanitize_line, notes)]
    )


def _about(device: Device, inventory: Inventory) -> str:
    fabric = device.links.fabric
    peers = [d.id for d in inventory.devices if fabric and d.links.fabric == fabric and d != device]
    facts = [
        "integrated" if device.integrated else "discrete",
        device.shared_memory and "shares the host's memory",
        device.architecture,
        peers and f"linked to {', '.join(peers) if len(peers) < 4 else f'{len(peers)} others'}",
        device.uuid,
    ]
    return ", ".join(str(fact) for fact in facts if fact)
