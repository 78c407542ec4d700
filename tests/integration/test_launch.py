"""The Python API's server, its log, and what starting up imports."""

import logging
import subprocess
import sys

import psutil
import pytest

import berth
from berth.errors import InputError
from tests.support.servers import fetch, filter_alive


def test_serve_logs_to_the_berth_logger_and_stops_its_engine_with_the_block(folder, caplog):
    with caplog.at_level(logging.INFO, "berth"), berth.serve(folder, name="m", port=0) as server:
        (replica,) = fetch(f"{server.url}/status")[1]["models"][0]["replicas"]
        engine = psutil.Process(replica["pid"])
    assert not filter_alive([engine])
    (record,) = (record for record in caplog.records if record.message.startswith("Serving m at "))
    assert record.name.startswith("berth") and record.levelno == logging.INFO


def test_serve_raises_a_start_up_error_in_the_callers_thread(tmp_path):
    with pytest.raises(InputError), berth.serve(tmp_path, port=0):
        pytest.fail("The block must not run.")


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("berth.ray.vllm_plugin", {"ray", "pydantic", "berth.config", "berth.launch"}),
        ("berth.ray.sentinel", {"ray", "pydantic", "berth.config", "berth.launch"}),
        ("berth.controller.supervisor", {"asyncio", "pydantic", "berth.config"}),
        ("berth.launch", {"ray", "berth.gateway", "berth.server"}),
    ],
)
def test_a_module_on_a_start_up_path_imports_nothing_heavy(module, unwanted):
    command = [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]
    assert unwanted.isdisjoint(subprocess.check_output(command, text=True).split())
