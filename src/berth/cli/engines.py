"""`berth engines`."""

import json

from berth import launch
from berth.cli.shared import AsJson, EnginePaths
from berth.utils.text import sanitize_line
from berth.utils.validation import Json


def engines(as_json: AsJson = False, engine_paths: EnginePaths = None) -> None:
    """List the inference engines, and how to install missing ones."""
    report = launch.list_engines(engine_paths)
    print(json.dumps(report, indent=2) if as_json else _format_report(report))


def _format_report(report: Json) -> str:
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
