"""`berth status`."""

import json

from berth.cli.shared import ApiKey, AsJson, Host, Port, Url
from berth.utils.text import format_table, sanitize_line
from berth.utils.units import pluralize
from berth.utils.validation import Json


def status(
    url: Url = None,
    host: Host = None,
    port: Port = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show the models and replicas of a running server."""
    from berth.client.connection import Connection

    report = Connection.from_options(url, host=host, port=port, api_key=api_key).fetch_status()
    print(json.dumps(report, indent=2) if as_json else _format_status(report))


def _format_status(report: Json) -> str:
    if not report["models"]:
        return "The server is still planning, or downloading its models."
    rows = [["Model", "Replica", "State", "Devices", "PID", "In flight", "Served", "Restarts"]]
    notes = ["The server is shutting down."] if report["draining"] else []
    for model in report["models"]:
        name = model["name"]
        if model["queued"]:
            notes.append(f"Model '{name}' has {pluralize(model['queued'], 'request')} waiting.")
        if model["last_error"]:
            notes += model["last_error"].split("\n")
        if not model["replicas"]:
            rows.append([name, "-", model["state"], "-", "-", "-", "-", "-"])
        for number, replica in enumerate(model["replicas"], 1):
            devices, pid = ",".join(replica["devices"]), str(replica["pid"] or "-")
            counts = [str(replica[key]) for key in ("in_flight", "served", "restarts")]
            rows.append([name, str(number), replica["state"], devices, pid, *counts])
            if replica["last_error"]:
                notes.append(f"{name}, replica {number}: {replica['last_error']}")
            if replica["state"] == "failed":
                notes += [f"  {line}" for line in replica["log_tail"]]
    lines = format_table(rows, right_aligned=range(4, 8))
    if notes:
        lines += ["", *map(sanitize_line, notes)]
    return "\n".join(lines)
