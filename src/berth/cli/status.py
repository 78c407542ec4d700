"""`berth status`."""

import json
from typing import Any

from berth.cli.shared import ApiKey, AsJson, Host, Port, Url
from berth.utils.text import format_table, sanitize_line


def status(
    url: Url = None,
    host: Host = None,
    port: Port = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show a running server's replicas."""
    from berth.client.connection import Connection

    report = Connection.from_options(url, host=host, port=port, api_key=api_key).status()
    print(json.dumps(report, indent=2) if as_json else _listing(report))


def _listing(report: dict[str, Any]) -> str:
    rows = [["Model", "Replica", "State", "Devices", "PID", "In flight", "Served", "Restarts"]]
    notes = ["It is stopping."] if report.get("draining") else []
    for model in report["models"]:
        if model["queued"]:
            notes.append(f"{model['name']} has {model['queued']} waiting.")
        if not model["replicas"]:
            rows.append([model["name"], "-", model["state"], *["-"] * 5])
        if model["last_error"]:
            notes += model["last_error"].split("\n")
        for number, replica in enumerate(model["replicas"], 1):
            counts = [str(replica[key]) for key in ("in_flight", "served", "restarts")]
            where = [",".join(replica["devices"]), str(replica["pid"] or "-")]
            rows.append([model["name"], str(number), replica["state"], *where, *counts])
            if replica["last_error"]:
                notes.append(f"{model['name']}, replica {number}: {replica['last_error']}")
            if replica["state"] == "failed":
                notes += [f"  {line}" for line in replica["log_tail"]]
    if not report["models"]:
        return "It is planning, or downloading its models."
    return "\n".join(
        [
            *format_table(rows, right_aligned=range(4, 8)),
            *[""] * bool(notes),
            *map(sanitize_line, notes),
        ]
    )
