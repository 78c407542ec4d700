"""Runs `berth` commands as a user would, in child processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import openai
import psutil

BERTH = [sys.executable, "-m", "berth"]


def berth_with_free_memory(free_bytes):
    """Return a command that runs Berth as if the machine had only this much free memory."""
    script = f"""
import dataclasses
from berth.__main__ import main
from berth.hardware import discovery
real = discovery.probe_cpu
discovery.probe_cpu = lambda *more: dataclasses.replace(real(*more), free_bytes={free_bytes})
main()
"""
    return [sys.executable, "-c", script]


def wait_until(condition, seconds=120):
    """Poll until `condition` is true, and return its value. The deadline only catches a hang."""
    deadline = time.monotonic() + seconds
    while True:
        start = time.monotonic()
        if result := condition():
            return result
        now = time.monotonic()
        assert now < deadline, "gave up waiting"
        # A costly condition is polled less often, since it takes CPU time from what it waits for.
        time.sleep(min(0.02 + 4 * (now - start), 0.1))


def filter_alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]


def run_berth(*arguments, env=None):
    command = [*BERTH, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def engine_url(pid):
    (port,) = {c.laddr.port for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"}
    return f"http://127.0.0.1:{port}"


def fetch(url, body=None, headers=None):
    """Send a GET, or a POST if there is a body, and return the status and the parsed JSON."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, data, headers or {}))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


class ServerProcess:
    """A running `berth serve`. `url`, `client` and `address` are set by `wait_until_ready`."""

    def __init__(self, process, log_path, key):
        self.process = process
        self.key = key
        self._log_path = log_path

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_for(self, pattern, seconds=120):
        """Wait for a pattern in the log, and return its match."""

        def match():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log, re.MULTILINE)

        return wait_until(match, seconds)

    def wait_until_ready(self, seconds=120):
        self.url = self.wait_for(r"^Serving .* at (http://\S+)/v1", seconds)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)
        self.address = ("127.0.0.1", urlsplit(self.url).port)

    def status(self):
        return fetch(f"{self.url}/status", headers=bearer(self.key))[1]

    def replicas(self):
        return self.status()["models"][0]["replicas"]

    def all_ready(self):
        """Wait until every replica of the first model is ready, and return them."""
        wait_until(lambda: all(replica["state"] == "ready" for replica in self.replicas()))
        return self.replicas()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextlib.contextmanager
def run_server(*arguments, env=None, wait=True, berth=BERTH, key="unused"):
    """Run `berth serve` on a free port. Afterwards, stop it and fail if it logged a traceback."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*berth, "serve", *map(str, arguments)],
            env=os.environ | {"BERTH_PORT": "0", "BERTH_DRAIN_SECONDS": "0.5"} | (env or {}),
            stderr=log,
            start_new_session=True,
            # Handle SIGHUP as in a terminal, even if the tests run under nohup.
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        )
        server = ServerProcess(process, Path(log.name), key)
        try:
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.terminate()
            process.wait(60)
        assert not re.search(r"(?m)^Traceback|Traceback.*\n.*berth/", server.log), server.log
