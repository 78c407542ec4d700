"""Runs all the probes at once. One that fails or hangs costs a warning."""

import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from berth.errors import InputError
from berth.hardware.cpu import probe_cpu
from berth.hardware.ggml_devices import list_devices
from berth.hardware.inventory import Device, Inventory
from berth.hardware.matching import reconcile
from berth.hardware.probes import PROBES
from berth.hardware.probes.host import Finding, Host, Probe

_PATIENCE_VARIABLE = "BERTH_PROBE_SECONDS"
_PATIENCE_SECONDS = 5
_MOST_PATIENCES = 4  # for a probe that keeps answering, but slowly


def discover(
    llama_servers: Mapping[Path, Mapping[str, str]] | None = None,
    root: Path = Path("/"),
    environ: Mapping[str, str] = os.environ,
) -> Inventory:
    """Each llama-server comes with the variables that it needs."""
    servers = llama_servers or {}
    host = Host(root, environ, probe_cpu(root), _patience_seconds(environ))
    runs = [_Run(vendor, probe, host) for vendor, probe in PROBES.items()]
    with ThreadPoolExecutor() as pool:
        answers = list(
            pool.map(lambda server: list_devices(server, servers[server], host), servers)
        )
    findings = [finding for run in runs for finding in run.findings()]

    probed = {finding.id: finding for finding in findings if isinstance(finding, Device)}
    builds = {server: listed for server, (listed, _) in zip(servers, answers, strict=True)}
    inventory = reconcile(list(probed.values()), builds, host)
    warnings = [finding for finding in findings if isinstance(finding, str)]
    warnings += [warning for _, more in answers for warning in more]
    return replace(inventory, warnings=(*warnings, *inventory.warnings))


def _patience_seconds(environ: Mapping[str, str]) -> float:
    text = environ.get(_PATIENCE_VARIABLE) or str(_PATIENCE_SECONDS)
    try:
        if 0 < float(text) <= 3600:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"{_PATIENCE_VARIABLE} is {text!r}; give a number of seconds up to 3600.")


class _Run:
    """A probe on a daemon thread, since a call into a driver cannot be interrupted."""

    def __init__(self, vendor: str, probe: Probe, host: Host) -> None:
        self._vendor = vendor
        self._patience_seconds = host.patience_seconds
        self._found: list[Finding] = []
        self._started = self._last_heard = time.monotonic()
        self._thread = threading.Thread(target=self._drain, args=(probe, host), daemon=True)
        self._thread.start()

    def _drain(self, probe: Probe, host: Host) -> None:
        try:
            for finding in probe(host):
                self._found.append(finding)
                self._last_heard = time.monotonic()
        except Exception as error:  # whatever a driver does, the other vendors' cards still count
            self._found.append(f"Looking for {self._vendor} devices failed: {error}.")

    def findings(self) -> list[Finding]:
        last_chance = self._started + (_MOST_PATIENCES - 1) * self._patience_seconds
        while self._thread.is_alive():
            deadline = min(self._last_heard, last_chance) + self._patience_seconds
            if deadline <= time.monotonic():
                found = list(self._found)
                known = any(isinstance(finding, Device) for finding in found)
                lost = "the links between its cards" if known else "its cards"
                return [
                    *found,
                    f"{self._vendor}'s driver is not answering, so {lost} may be missing. "
                    f"{_PATIENCE_VARIABLE}=60 waits longer.",
                ]
            self._thread.join(deadline - time.monotonic())
        return self._found
