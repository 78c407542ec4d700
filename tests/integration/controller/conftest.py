import contextlib

import pytest

from tests.support.fake_engine import FakeEngine
from tests.support.servers import run_server
from tests.support.shapes import write_dense_gguf


@pytest.fixture
def serve_fake_engine(tmp_path):
    """Serve the model `m` on a fake llama-server, with one of `faults` for each of its starts."""

    @contextlib.contextmanager
    def serve(faults, *arguments, **options):
        engine = FakeEngine(tmp_path / "engine", "llama-server", faults=faults)
        model = write_dense_gguf(tmp_path / "m.gguf", 0.01, layers=2, context=2048)
        arguments = [model, "--name", "m", "--engine-path", engine.program, *arguments]
        with run_server(*arguments, **options) as server:
            yield server, engine

    return serve
