import json

import pytest

from berth.checkpoints.store import open_checkpoint
from tests.support.checkpoints import SHAPE


@pytest.fixture
def make_checkpoint(tmp_path):
    """Return a function that opens a checkpoint of a small config.json, with no weights."""

    def make(model_type, **settings):
        config = SHAPE | {"model_type": model_type} | settings
        (tmp_path / "config.json").write_text(json.dumps(config))
        return open_checkpoint(tmp_path)

    return make
