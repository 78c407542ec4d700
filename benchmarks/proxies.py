"""The gateway alone, beside other proxies: make bench-proxies

Each proxy has the first core. The instant engine and wrk, with 32 connections, share the second.
It needs Debian's nginx-light and wrk.
"""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import instant_engine, servers
from benchmarks.pairs import format_spread
from benchmarks.workloads import download_model
from berth.client.connection import Connection
from berth.client.load_test import run_load

_ROUNDS, _SECONDS = 5, 3
_BODY = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
_NGINX = """user root; daemon off; pid nginx.pid; error_log stderr; master_process off; events {}
http { access_log off; upstream engine { server UPSTREAM; keepalive 64; }
  client_body_temp_path a; proxy_temp_path b; fastcgi_temp_path c; uwsgi_temp_path d;
  scgi_temp_path e;
  server { listen 127.0.0.1:PORT; keepalive_requests 1000000; location / { proxy_pass http://engine;
    proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off; } } }"""


def make_berth_command(python, folder):
    """Returns the command that serves the instant engine. The port is still to be appended."""
    engine = folder / "vllm"
    engine.write_text(f"#!{sys.executable}\n{Path(instant_engine.__file__).read_text()}")
    engine.chmod(0o755)
    options = ["--name", "m", "--engine", "vllm", "--engine-path", engine, "--port"]
    return [python, "-m", "berth", "serve", download_model(), *options]


def _setups(folder, programs, upstream):
    params = {"model": "openai/m", "api_base": f"{upstream}/v1", "api_key": "none"}
    listed = {"model_list": [{"model_name": "m", "litellm_params": params}]}
    (folder / "litellm.yaml").write_text(json.dumps(listed))
    (folder / "nginx.in").write_text(_NGINX.replace("UPSTREAM", upstream.removeprefix("http://")))
    nginx = f'cd {folder}; sed "s/PORT/$0/" nginx.in >nginx.conf; exec nginx -p . -c nginx.conf'
    local = ["--host", "127.0.0.1"]
    commands = {
        "Berth": make_berth_command(sys.executable, folder),
        "LiteLLM": [programs / "litellm", "--config", folder / "litellm.yaml", *local, "--port"],
        "vllm-router": [
            programs / "vllm-router",
            "--worker-urls",
            upstream,
            "--log-level",
            "error",
            *local,
            "--port",
        ],
        "nginx": ["sh", "-c", nginx],
    }
    quiet = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOG": "ERROR",
        "LITELLM_MODE": "PRODUCTION",
        "LITELLM_DANGEROUSLY_PERMIT_WEAK_OR_UNSET_MASTER_KEY": "true",  # no side checks a key
    }
    return [servers.Setup(name, ["taskset", "-c", 0, *c], quiet) for name, c in commands.items()]


def measure_request_rate(folder, url, stream):
    body = _BODY | {"stream": stream}
    (outcome,), _ = run_load(Connection(url, None), [body], 1)
    if outcome.error or len(outcome.arrivals) != instant_engine.EVENTS * stream:
        raise RuntimeError(f"{url} gave another answer: {outcome}")
    script = folder / "post.lua"
    script.write_text(
        f'wrk.method = "POST"; wrk.body = [=[{json.dumps(body)}]=]\n'
        'wrk.headers["Content-Type"] = "application/json"'
    )
    # A slow proxy runs for longer, so that the requests cut off at the end matter little.
    seconds = max(_SECONDS, min(10, round(outcome.seconds * 32 * 4)))
    options = ["-t1", "-c32", f"-d{seconds}s", "--timeout", "60s", "-s", script]
    report = subprocess.check_output(
        ["taskset", "-c", "1", "wrk", *options, f"{url}/v1/chat/completions"], text=True
    )
    if "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(report)
    time.sleep(0.5)
    return float(re.search(r"Requests/sec: *(\S+)", report)[1])


def main():
    if "RAY_TMPDIR" not in os.environ:
        sys.exit("LiteLLM contacts outside addresses when it starts. Run this under tests/offline.")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        instant = servers.Setup("engine", [sys.executable, instant_engine.__file__])
        upstream = stack.enter_context(servers.run_server(instant)).url
        setups = _setups(folder, Path(sys.argv[1]).absolute(), upstream)
        urls = {s.label: stack.enter_context(servers.run_server(s)).url for s in setups}
        print("| A second | Proxy | Rate | Berth's, of that (range) |\n|---|---|---|---|")
        for title, each in (("Requests", 1), ("Stream chunks", instant_engine.EVENTS)):
            rates = {name: [] for name in urls}
            for _ in range(_ROUNDS):
                for name, url in urls.items():
                    rates[name].append(each * measure_request_rate(folder, url, each > 1))
            for name, own in rates.items():
                ratios = [a / b for a, b in zip(rates["Berth"], own, strict=True)]
                spread = format_spread(ratios, unit="x")
                print(
                    f"| {title} | {name} | {statistics.median(own):,.0f} | {spread} |", flush=True
                )


if __name__ == "__main__":
    main()
