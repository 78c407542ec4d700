"""Discovering this machine's hardware. A probe that fails or hangs only adds a warning."""

import contextlib
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from berth.errors import InputError
from berth.hardware.cpu import probe_cpu
from berth.hardware.ggml_devices import list_ggml_devices
from berth.hardware.inventory import Device, Inventory
from berth.hardware.matching import merge_devices
from berth.hardware.probes import PROBES
from berth.hardware.probes.host import Host, Probe, ProbeResult

_TIMEOUT_VARIABLE = "BERTH_PROBE_SECONDS"
_DEFAULT_TIMEOUT_SECONDS = 5
_MAX_TIMEOUTS = 4  # A probe that keeps making progress may take this many timeouts in total.


def discover(
    llama_servers: Mapping[Path, Mapping[str, str]] | None = None,
    root: Path = Path("/"),
    environ: Mapping[str, str] = os.environ,
) -> Inventory:
    """Run every vendor's probe in parallel, and merge their devices with llama.cpp's.

    `llama_servers` maps each program to ask for its devices to the variables that it needs.
    `root` is the root of the file system, under which /sys, /proc and /dev are read.
    """
    servers = llama_servers or {}
    host = Host(root, environ, probe_cpu(root), _read_timeout(environ))
    threads = [_ProbeThread(vendor, probe, host) for vendor, probe in PROBES.items()]
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(lambda path: list_ggml_devices(path, servers[path], host), servers))
    results = [result for thread in threads for result in thread.wait()]

    probed = {result.id: result for result in results if isinstance(result, Device)}
    listed = {server: devices for server, (devices, _) in zip(servers, outputs, strict=True)}
    inventory = merge_devices(list(probed.values()), listed, host)
    warnings = [result for result in results if isinstance(result, str)]
    warnings += [warning for _, server_warnings in outputs for warning in server_warnings]
    return replace(inventory, warnings=(*warnings, *inventory.warnings))


def _read_timeout(environ: Mapping[str, str]) -> float:
    text = environ.get(_TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_SECONDS)
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise InputError(f"{_TIMEOUT_VARIABLE} is {text!r}. Give a number of seconds up to 3600.")


class _ProbeThread:
    """Runs one probe on a daemon thread, because a call into a driver cannot be interrupted."""

    def __init__(self, vendor: str, probe: Probe, host: Host) -> None:
        self._vendor = vendor
        self._timeout_seconds = host.timeout_seconds
        self._results: list[ProbeResult] = []
        self._start_time = self._progress_time = time.monotonic()
        self._thread = threading.Thread(target=self._run, args=(probe, host), daemon=True)
        self._thread.start()

    def _run(self, probe: Probe, host: Host) -> None:
        try:
            for result in probe(host):
                self._results.append(result)
                self._progress_time = time.monotonic()
        except Exception as error:  # Whatever one driver does, other vendors' devices still count.
            self._results.append(f"Looking for {self._vendor} devices failed: {error}.")

    def wait(self) -> list[ProbeResult]:
        """Return the probe's results. If it times out, return those so far and a warning."""
        last_extension = self._start_time + (_MAX_TIMEOUTS - 1) * self._timeout_seconds
        while self._thread.is_alive():
            deadline = min(self._progress_time, last_extension) + self._timeout_seconds
            if deadline <= time.monotonic():
                results = list(self._results)
                has_devices = any(isinstance(result, Device) for result in results)
                missing = "the links between its GPUs" if has_devices else "its GPUs"
                return [
                    *results,
                    f"{self._vendor}'s driver is not answering, so {missing} may be missing. "
                    f"Set {_TIMEOUT_VARIABLE}=60 to wait longer.",
                ]
            self._thread.join(deadline - time.monotonic())
        return self._results
