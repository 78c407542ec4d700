"""Real vLLM on the CPU. `make test-vllm` runs these tests, and `make test` does not."""

import contextlib
import os
import socket

import pytest

from tests.support.servers import run_server


@pytest.fixture(scope="session")
def options():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use `make test-vllm`"
    return ["--engine", "vllm", "--engine-path", os.environ["BERTH_TEST_VLLM"], "--name", "m"]


@pytest.fixture(scope="session")
def run_vllm(options):
    """Serves a model as `m`, in float32, and checks afterwards that no request crashed vLLM."""

    @contextlib.contextmanager
    def run(model, *more):
        exact = ["--precision", "float32", "--engine-args", "--enforce-eager"]
        with run_server(model, *options, *exact, *more, wait=False) as server:
            server.wait_until_ready(600)
            yield server
            assert server.replicas()[0]["restarts"] == 0, server.log

    return run
