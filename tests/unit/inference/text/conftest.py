from functools import partial

import pytest

from tests.support.replay import Replayer


@pytest.fixture
def make_replayer(tmp_path, monkeypatch):
    return partial(Replayer, tmp_path, monkeypatch)
