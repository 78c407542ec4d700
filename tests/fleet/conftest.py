import contextlib

import pytest

from tests.support.servers import serving
from tests.support.shapes import dense_gguf
from tests.support.stand_ins import StandIn


@pytest.fixture
def faulty(tmp_path):
    """Serves `m` on a stand-in llama-server that has these faults."""

    @contextlib.contextmanager
    def serve(faults, *arguments, **options):
        engine = StandIn(tmp_path / "engine", "llama-server", faults=faults)
        model = dense_gguf(tmp_path / "m.gguf", 0.01, layers=2, context=2048)
        arguments = [model, "--name", "m", "--engine-path", engine.program, *arguments]
        with serving(*arguments, **options) as server:
            yield server, engine

    return serve
