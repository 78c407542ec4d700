"""`berth devices` and `berth engines`. Each listing is written from what `--json` prints."""

import json
import os
import signal
import sys
from typing import Annotated

import typer

import berth
from berth.cli.help import SectionedCommand, SectionedGroup
from berth.cli.shared import AsJson, suppress_stdout
from berth.errors import InputError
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


engines = typer.Typer(cls=SectionedGroup, subcommand_metavar="[COMMAND]", rich_markup_mode=None)


@engines.callback(invoke_without_command=True)
def list_engines(
    context: typer.Context, as_json: AsJson = False, engine_path: EnginePaths = None
) -> None:
    """List the inference engines, or install or remove one."""
    from berth import launch

    if context.invoked_subcommand is None:
        report = launch.list_engines(engine_path)
        print(json.dumps(report, indent=2) if as_json else _format_engines(report))
    elif as_json or engine_path:
        command = f"berth engines {context.invoked_subcommand}"
        raise InputError(f"`{command}` takes neither --json nor --engine-path.")


@engines.command(cls=SectionedCommand)
def install(
    engine: str,
    backend: str | None = None,
    version: str | None = None,
    method: Annotated[str | None, typer.Option("--from")] = None,
) -> None:
    """Install an engine's build for this machine's devices.

    The build goes in Berth's own folder, where it replaces an earlier one for the same backend.

    Args:
        engine: llamacpp or vllm.
        backend: The driver stack to install for: cpu, cuda, rocm, xpu (SYCL), or for llama.cpp also
            vulkan or metal. By default, Berth chooses it from the GPUs.
        version: The engine's version, such as b9222 for llama.cpp or 0.35.0 for vLLM.
        method: Where llama.cpp comes from: release, conda-forge or source. By default, Berth tries
            the first two in that order, and an update uses the installed build's.
    """
    from berth.installer import install_engine

    for number in (signal.SIGTERM, signal.SIGHUP):  # Clean up after these as after Ctrl-C.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    options = {"backend": backend, "version": version, "method": method}
    print(sanitize_line(str(install_engine(engine, os.environ, _report, **options))))


@engines.command(cls=SectionedCommand)
def remove(
    engine: Annotated[str | None, typer.Argument(metavar="[ENGINE]")] = None,
    backend: str | None = None,
    yes: Annotated[bool, typer.Option("--yes", "-y")] = False,
) -> None:
    """Remove an engine that `berth engines install` installed. Other copies are never touched.

    Args:
        engine: llamacpp or vllm. Without it, Berth asks whether to remove every engine.
        backend: Remove only the build for this backend.
        yes: Do not ask before removing every engine.
    """
    from berth.installer import list_installed, remove_engine

    if engine is None and backend is not None:
        raise InputError("--backend needs an engine, as in `berth engines remove llamacpp`.")
    names = list_installed(os.environ) if engine is None else [engine]
    if not names:
        _report("Berth has installed no engine.")
    elif engine is None and not yes:
        typer.confirm(f"Remove {' and '.join(names)}?", abort=True, err=True)
    for name in names:
        remove_engine(name, os.environ, _report, backend=backend)


def _report(message: str) -> None:
    print(sanitize_line(message), file=sys.stderr)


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
    cores = pluralize(cpu["cores"], "core")
    if slow_cores := cpu.get("slow_cores"):
        cores += f" and {pluralize(slow_cores, 'unused efficiency core')}"
    cpu_details = ", ".join([cores, *cpu.get("instruction_sets", ())])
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
