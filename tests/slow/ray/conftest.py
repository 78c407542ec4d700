"""These tests start real Ray clusters. Run them with `make test-ray`."""

import os

import pytest

from tests.support import clusters

# Ray lowers the priority of its workers, and the tests that run beside these would starve them.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112


@pytest.fixture(scope="session", autouse=True)
def _require_offline():
    if not clusters.is_offline():
        pytest.fail("Ray contacts outside addresses as it starts. Use `make test-ray`.")


@pytest.fixture(scope="module")  # Some modules need there to be no cluster.
def head_node():
    with clusters.run_head_node() as cluster:
        yield cluster


@pytest.fixture
def nodes(head_node):
    """A cluster with only its head node. The test adds the workers that it needs."""
    yield head_node
    head_node.remove_workers()
