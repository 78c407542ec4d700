"""`berth devices` and `berth engines`. Each formats its text from the data that `--json` prints."""

import json
from typing import Annotated

import typer

import berth
from berth.cli.shared import AsJson, suppress_stdout
from berth.utils.text import format_table, sanitize_line
from berth.utils.units import format_size, pluralize
from berth.utils.validation import Json

_MAX_NAMED_PEERS = 3
EnginePaths = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="An engine to inspect, or its folder.")
]


def devices(
    as_json: AsJson = False,
    engine_path: EnginePaths = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", envvar="BERTH_RAY")] = None,
) -> None:
    """List the CPU and GPUs, with the names that --device accepts.

    Args:
        ray: List the nodes of the Ray cluster at this address, or give auto to find the cluster.
    """
    if ray is None:
        inventory = berth.devices(engine_path=engine_path).to_json()
        print(json.dumps(inventory, indent=2) if as_json else _format_inventory(inventory))
        return
    with suppress_stdout():
        nodes = [node.to_json() for node in berth.nodes(ray, engine_path=engine_path)]
    if as_json:
        print(json.dumps({"nodes": nodes}, indent=2))
    else:
        print("\n\n".join(f"{_describe_node(node)}\n{_format_inventory(node)}" for node in nodes))


def engines(as_json: AsJson = False, engine_path: EnginePaths = None) -> None:
    """List the inference engines, and how to install missing ones."""
    from berth.launch import list_engines

    report = list_engines(engine_path)
    print(json.dumps(report, indent=2) if as_json else _format_engines(report))


def _format_engines(report: Json) -> str:
    lines = []
    for engine in report["engines"]:
        lines += [f"{engine['name']}: {engine['runs']}", f"  Beam search: {engine['beams']}"]
        for install in engine["builds"]:
            program = " ".join(filter(None, [install["program"], install["version"]]))
            devices = ", ".join(install["devices"]) or "no device on this machine"
            lines.append(f"  Installed: {program}, for {devices}")
        if not engine["builds"]:
            lines.append("  Not installed.")
        lines += [f"  For {backend}: {advice}." for backend, advice in engine["missing"].items()]
        lines.append("")
    lines += [f"WARNING: {warning}" for warning in report["warnings"]]
    return "\n".join(map(sanitize_line, lines)).rstrip()


def _describe_node(node: Json) -> str:
    cpus, gpus = (pluralize(int(node["resources"].get(kind, 0)), kind) for kind in ("CPU", "GPU"))
    if node["accelerator_type"]:
        gpus += f" of type {sanitize_line(node['accelerator_type'])}"
    return f"{'Head' if node['head'] else 'Node'} {node['name']} gives Ray {cpus} and {gpus}."


def _format_inventory(inventory: Json) -> str:
    cpu, gpus = inventory["cpu"], inventory["devices"]
    cpu_details = ", ".join([pluralize(cpu["cores"], "core"), *cpu.get("instruction_sets", ())])
    rows = [
        ["Device", "Also called", "Product", "Memory", "Free", ""],
        ["cpu", "", cpu["name"], *_format_memory(cpu), cpu_details],
    ]
    if len(cpu["numa_nodes"]) > 1:
        for node in cpu["numa_nodes"]:
            name = f"NUMA node {node['id']}"
            rows.append(["", "", name, *_format_memory(node), f"CPUs {node['cpus']}"])
    for gpu in gpus:
        aliases, details = ", ".join(gpu.get("aliases", ())), _describe_gpu(gpu, gpus)
        rows.append([gpu["id"], aliases, gpu["name"], *_format_memory(gpu), details])
    notes = [f"Hidden: {d['id']} ({d['name']}): {d['hidden_by']}." for d in inventory["hidden"]]
    notes += [f"WARNING: {warning}" for warning in inventory["warnings"]]
    lines = format_table(rows, right_aligned=(3, 4))
    if notes:
        lines += ["", *map(sanitize_line, notes)]
    return "\n".join(lines)


def _format_memory(device: Json) -> tuple[str, str]:
    return format_size(device["memory_bytes"]), format_size(device["free_bytes"])


def _describe_gpu(gpu: Json, all_gpus: list[Json]) -> str:
    details = ["integrated" if gpu["integrated"] else "discrete"]
    if gpu["shared_memory"]:
        details.append("shares the host's memory")
    details.append(gpu.get("architecture", ""))
    fabrics = {other["id"]: other.get("links", {}).get("fabric") for other in all_gpus}
    fabric = fabrics.pop(gpu["id"])
    if peers := [peer for peer in fabrics if fabric and fabrics[peer] == fabric]:
        names = ", ".join(peers) if len(peers) <= _MAX_NAMED_PEERS else f"{len(peers)} others"
        details.append(f"linked to {names}")
    return ", ".join(filter(None, [*details, gpu.get("uuid")]))
