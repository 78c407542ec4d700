import pytest

from berth.hardware.discovery import discover
from tests.support import drivers
from tests.support.llamacpp import listing_stand_in


@pytest.fixture
def root(tmp_path, monkeypatch):
    drivers.add_host(tmp_path / "root")
    drivers.install_nvml(monkeypatch, [])
    return tmp_path / "root"


@pytest.fixture
def discover_with(root, tmp_path):
    """Discovers the fake machine, given each llama-server's listing and the environment."""

    def run(*listings, **environ):
        programs = [listing_stand_in(tmp_path / f"build{n}", x) for n, x in enumerate(listings)]
        return discover({program: {} for program in programs}, root, environ)

    return run
