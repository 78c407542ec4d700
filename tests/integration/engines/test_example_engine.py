"""A new engine needs only its adapter and a registry entry, to be found, planned and served."""

import pytest

import berth
from berth.engines.registry import ADAPTERS
from tests.support.example_engine import ADAPTER
from tests.support.fake_engine import FakeEngine
from tests.support.servers import fetch
from tests.support.shapes import write_dense_gguf


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Registers the adapter, and makes `tinyserve` the only engine program on PATH."""
    fake = FakeEngine(tmp_path / "fake", "server")
    program = tmp_path / "tinyserve"
    program.write_text(f'#!/bin/sh\nVLLM_API_KEY=$TINYSERVE_API_KEY exec {fake.program} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("LEMONADE_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(ADAPTERS, ADAPTER.name, ADAPTER)
    return fake


@pytest.fixture
def model(tmp_path):
    return write_dense_gguf(tmp_path / "m.gguf", 0.1, context=1024)


def test_a_model_is_planned_on_the_new_engine(engine, model, tmp_path):
    (planned,) = berth.plan(model, device="cpu", engine_args="-s 1 --max-len 512 --seed 2").models
    (replica,) = planned.replicas
    assert (planned.engine, planned.context) == ("tiny", 512)
    flags = ("--max-len", "512", "--seed", "2", "--slots", "1")
    assert replica.command == (str(tmp_path / "tinyserve"), "--model", str(model), *flags)


def test_requests_reach_the_new_engine_through_its_translator(engine, model):
    with berth.serve(model, device="cpu", port=0) as server:
        url = f"{server.url}/v1/completions"
        assert fetch(url, {"prompt": "a"})[0] == 200
        status, response = fetch(url, {"prompt": "a", "num_beams": 2})
    assert (status, response["error"]["param"]) == (400, "num_beams")
    (request,) = engine.read_records("requests")
    assert request["body"]["max_tokens"] == 16
