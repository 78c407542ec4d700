import shutil
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from berth.inference.executors.cpu import _kernels
from tests.support import checkpoints
from tests.support.servers import serving

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(params=_kernels.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("BERTH_KERNELS", request.param)
    return request.param


@pytest.fixture(scope="session")
def random_checkpoint(tmp_path_factory):
    @cache
    def make(variant):
        folder = tmp_path_factory.mktemp(variant)
        return checkpoints.write_random(folder, *checkpoints.VARIANTS[variant])

    return make


@pytest.fixture
def folder(random_checkpoint, tmp_path):
    """A small Llama that the test may change."""
    return shutil.copytree(random_checkpoint("llama"), tmp_path / "a model")


@pytest.fixture(scope="session")
def smollm():
    return checkpoints.download(checkpoints.SMALL)


@pytest.fixture(scope="session")
def server(smollm):
    names = ["--name", "smol", "--name", checkpoints.SMALL]
    with serving(checkpoints.SMALL, *names, "--context", 512, "--kv-tokens", "4k") as running:
        yield running
