"""`berth devices`."""

import json

import berth
from berth.cli.shared import AsJson, EnginePaths
from berth.hardware.inventory import Device, Inventory
from berth.text import printable, table
from berth.units import counted, ranges_text, size_text


def devices(as_json: AsJson = False, engine_paths: EnginePaths = None) -> None:
    """List the processors here, under every name that they go by."""
    inventory = berth.devices(engine_path=engine_paths)
    print(json.dumps(inventory.to_json(), indent=2) if as_json else _listing(inventory))


def _listing(inventory: Inventory) -> str:
    cpu = inventory.cpu
    about = ", ".join([counted(cpu.cores, "core"), *cpu.instruction_sets])
    rows = [
        ["Device", "Also called", "Product", "Memory", "Free", ""],
        ["cpu", "", cpu.name, size_text(cpu.memory_bytes), size_text(cpu.free_bytes), about],
    ]
    for node in cpu.nodes if len(cpu.nodes) > 1 else ():
        sizes = [size_text(node.memory_bytes), size_text(node.free_bytes)]
        rows.append(["", "", f"NUMA node {node.id}", *sizes, f"CPUs {ranges_text(node.cpus)}"])
    for device in inventory.devices:
        sizes = [size_text(device.memory_bytes), size_text(device.free_bytes)]
        aliases = ", ".join(device.aliases)
        rows.append([device.id, aliases, device.name, *sizes, _about(device, inventory)])
    notes = [f"Hidden: {d.id} ({d.name}): {d.hidden_by}." for d in inventory.hidden]
    notes += [f"WARNING: {warning}" for warning in inventory.warnings]
    return "\n".join([*table(rows, right=(3, 4)), *[""] * bool(notes), *map(printable, notes)])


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
