"""`berth engines`."""

import json
from typing import Any

from berth.cli.shared import AsJson, EnginePaths
from berth.utils.text import sanitize_line


def engines(as_json: AsJson = False, engine_paths: EnginePaths = None) -> None:
    """List the engines that are installed, what each can do, and how to get the rest."""
    from berth.controller.engine_report import report_engines

    report = report_engines(engine_paths)
    print(json.dumps(report, indent=2) if as_json else _listing(report))


def _listing(report: dict[str, Any]) -> str:
    lines = []
    for engine in report["engines"]:
        lines += [f"{engine['name']}: {engine['runs']}", f"  Beam search: {engine['beams']}"]
        for build in engine["builds"]:
            version = f" {build['version']}" if build["version"] else ""
            devices = ", ".join(build["devices"]) or "no device here"
            lines.append(f"  Installed: {build['program']}{version}, for {devices}")
        lines += [] if engine["builds"] else ["  Not installed."]
        lines += [*(f"  For {backend}: {how}." for backend, how in engine["missing"].items()), ""]
    lines += [f"WARNING: {warning}" for warning in report["warnings"]]
    return "\n".join(map(sanitize_line, lines)).rstrip()
