import pytest

from tests.support import clusters


@pytest.fixture(scope="session")
def head():
    with clusters.head() as nodes:
        yield nodes


@pytest.fixture
def nodes(head):
    yield head
    head.remove_workers()
