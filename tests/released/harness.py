"""Runs Berth as its users do, and compares its output with the released interface."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

BERTH = [sys.executable, "-m", "berth"]
JSON_TYPES = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}


def load_data(name):
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text())


def run_berth(*arguments, env=None, stdin=""):
    return subprocess.run(
        [*BERTH, *map(str, arguments)],
        env=os.environ | (env or {}),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
    )


def run_json(*arguments, env=None):
    result = run_berth(*arguments, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def list_key_types(value, path=""):
    """Yield a pair such as ("models[].name", "string") for every value inside a JSON value."""
    if path:
        yield path, JSON_TYPES[type(value)]
    if isinstance(value, dict):
        for key, item in value.items():
            yield from list_key_types(item, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from list_key_types(item, f"{path}[]")


def assert_has_released_keys(output_name, output):
    found = set(list_key_types(output))
    found |= {(path, "any") for path, _ in found}
    assert set(load_data("json_keys")[output_name].items()) - found == set()


def assert_contains(actual, expected, path="value"):
    """Assert that two JSON values are equal, except that `actual`'s objects may have more keys."""
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert key in actual, f"{path} has no key {key!r}"
            assert_contains(actual[key], item, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, item in enumerate(expected):
            assert_contains(actual[index], item, f"{path}[{index}]")
    else:
        assert actual == expected, path


def index_settings(model):
    """Map each setting of one model in a plan's JSON to its value and origin."""
    return {each["setting"]: (each["value"], each["origin"]) for each in model["settings"]}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    """Poll until `condition()` is true. The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def request(url, body=None, *, key=None, headers=None, method=None):
    """Return the response's status and body, which is parsed if it is JSON."""
    address = urlsplit(url)
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"} | (headers or {})
    if key:
        headers["Authorization"] = f"Bearer {key}"
    with contextlib.closing(http.client.HTTPConnection(address.netloc, timeout=300)) as connection:
        connection.request(
            method or ("GET" if data is None else "POST"), address.path, data, headers
        )
        response = connection.getresponse()
        content = response.read().decode()
    is_json = response.getheader("Content-Type", "").startswith("application/json")
    return response.status, json.loads(content) if is_json and content else content


@contextlib.contextmanager
def run_server(*arguments, env, log_path):
    """Run `berth serve`, and yield the URL from its `Serving` line."""

    def find_url():
        log = log_path.read_text()
        assert process.poll() is None, log
        return re.search(r"(?m)^Serving .+ at (http://\S+)/v1 \(.+\)$", log)

    with log_path.open("w") as log_file:
        command = [*BERTH, "serve", *map(str, arguments)]
        process = subprocess.Popen(command, env=os.environ | env, stderr=log_file)
    try:
        yield wait_until(find_url)[1]
    finally:
        process.terminate()
        process.wait(60)
