import gc
import os
import shutil
import signal
import sys
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import checkpoints, llamacpp, scripted_model, speech
from tests.support.servers import run_server
from tests.support.variants import RANDOM

if os.environ.get("BERTH_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # it must be set before Triton is imported

# Two files are tested at once. On a busy machine, a tiny model runs many times slower in PyTorch
# with a second thread, and idle threads would spin on the other file's core.
assert "torch" not in sys.modules, "PyTorch reads these variables when it is imported."
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# A background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# No test, and no process that one starts, sees the developer's Ollama, LM Studio or Lemonade.
os.environ["BERTH_STORES"] = "none"

# `make` installs the tests' packages without bytecode, so it must be cached on first use.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

TESTS = Path(__file__).parent
UNIT_TESTS = TESTS / "unit"
# These go first, since they are long and have no tight deadline: `make test` runs Ray's tests
# beside them. The short unit tests go last, so that the workers finish together.
FIRST = (
    "integration/models",
    "slow",
    "integration/inference/speech",
    "integration/inference/sampling",
    "integration/inference/executors",
    "integration/inference/core",
    "fuzz",
)
DOWNLOADS = {"smollm", "larger_smollm", "whisper_tiny", "minilm"}  # fixtures that use the hub

_NO_DEADLINE = settings(deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("repeatable", _NO_DEADLINE, derandomize=True, max_examples=200)
settings.register_profile("fuzz", _NO_DEADLINE, derandomize=False, max_examples=4_000)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if a test lacks a program")
    parser.addoption("--no-downloads", action="store_true", help="leave out real models")


def pytest_generate_tests(metafunc):
    if "instruction_set" in metafunc.fixturenames:
        # The import is late so that other tests run without the compiled kernels.
        from berth.inference.executors.cpu import _kernels

        metafunc.parametrize("instruction_set", _kernels.instruction_sets(), indirect=True)


@cache
def rank_file(path):
    ranks = (rank for rank, folder in enumerate(FIRST) if path.is_relative_to(TESTS / folder))
    return next(ranks, len(FIRST) + path.is_relative_to(UNIT_TESTS))


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: rank_file(item.path))
    for item in items:
        if item.path.is_relative_to(UNIT_TESTS) and DOWNLOADS.intersection(item.fixturenames):
            raise pytest.UsageError(f"{item.nodeid} downloads a model. Move it to integration/.")
    if config.getoption("--no-downloads"):
        items[:] = [item for item in items if DOWNLOADS.isdisjoint(item.fixturenames)]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test modules import is permanent, so the garbage collector need not scan it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise, Triton reports its frozen objects as leaks.


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = [r for r in reporter.stats.get("skipped", []) if "reference_data" not in r.keywords]
    if session.config.getoption("--no-skips") and skipped:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def _own_weight_cache(tmp_path_factory):
    folder = os.environ["BERTH_WEIGHT_CACHE"] = str(tmp_path_factory.mktemp("weights"))
    yield
    shutil.rmtree(folder)


@pytest.fixture(scope="session", autouse=True)
def _no_installed_engines(tmp_path_factory):
    """Hides what the developer has added with `berth engines install`."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def reference_data():
    """Other people's files, which may not be copied into the project."""
    beside = Path(__file__).parents[2] / "shared/data"
    folder = Path(os.environ.get("BERTH_REFERENCE_DATA", beside))
    return folder if folder.is_dir() else pytest.skip("BERTH_REFERENCE_DATA names no folder")


@pytest.fixture
def instruction_set(request, monkeypatch):
    """Runs the test once for each instruction set that this CPU supports."""
    monkeypatch.setenv("BERTH_KERNELS", request.param)
    return request.param


@pytest.fixture(scope="session")
def random_checkpoint(tmp_path_factory):
    @cache
    def make(variant):
        case, folder = RANDOM[variant], tmp_path_factory.mktemp(variant)
        return checkpoints.write_random(folder, case.model_type, case.settings, case.draws)

    return make


@pytest.fixture
def folder(random_checkpoint, tmp_path):
    """A small Llama that the test may change."""
    return shutil.copytree(random_checkpoint("llama"), tmp_path / "a model")


@pytest.fixture(scope="session")
def smollm():
    return checkpoints.download(checkpoints.SMALL)


@pytest.fixture(scope="session")
def larger_smollm():
    return checkpoints.download(checkpoints.LARGE)


@pytest.fixture(scope="session")
def llama_cpp_source():
    """llama.cpp's source tree, for its converter and its vocabulary cases."""
    folder = Path(
        os.environ.get("BERTH_TEST_LLAMA_SOURCE", TESTS.parent / ".venv/llama.cpp-source")
    )
    return folder if folder.is_dir() else pytest.skip("needs `make .venv/llama.cpp-source`")


@pytest.fixture(scope="session")
def smollm_gguf(smollm, tmp_path_factory):
    return llamacpp.convert_smollm(smollm, tmp_path_factory.mktemp("gguf") / "smollm-F16.gguf")


@pytest.fixture(scope="session")
def server(smollm):
    names = ["--name", "smol", "--name", checkpoints.SMALL]
    with run_server(checkpoints.SMALL, *names, "--context", 512, "--kv-tokens", "4k") as running:
        yield running


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    """The scripted agent of `scripted_model`, as `builtin` and as `llamacpp` on those engines.

    The server needs its `key`, and returns reasoning apart from the answer.
    """
    folder = scripted_model.write_scripted_model(tmp_path_factory.mktemp("agent"))
    gguf = llamacpp.convert_smollm(folder, tmp_path_factory.mktemp("gguf") / "agent.gguf")
    names, key = ["--name", "builtin", "--name", "llamacpp"], "agent-key"
    options = ["--engine-path", llamacpp.real_server(), "--device", "cpu", "--threads", 1]
    options += ["--replicas", 1, "--context", 4096, "--split-reasoning", "--api-key", key]
    with run_server(folder, gguf, *names, *options, key=key) as running:
        running.wait_for("(?s)Serving .*Serving ")
        yield running


@pytest.fixture(params=["builtin", "llamacpp"])
def agent_model(request):
    """Runs the test once for each model of `agent_server`."""
    return request.param


@pytest.fixture(scope="session")
def whisper_tiny():
    return checkpoints.download(speech.TINY)


@pytest.fixture(scope="session")
def speech_server(whisper_tiny, random_checkpoint):
    """Whisper, beside a small language model."""
    names = ["--name", "whisper", "--name", "org/text"]
    with run_server(whisper_tiny, random_checkpoint("llama"), *names, "--grpc-port", 0) as running:
        running.wait_for("(?s)Serving .*Serving ")
        running.grpc_address = "127.0.0.1:" + running.wait_for(r"gRPC is on port (\d+)")[1]
        yield running


@pytest.fixture(scope="session")
def minilm():
    return checkpoints.download(checkpoints.EMBEDDER)
