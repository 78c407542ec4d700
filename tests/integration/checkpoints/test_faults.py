"""Disks that are full or read-only, kills at a bad moment, and caches that are shared."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest

from tests.support.servers import BERTH, fetch, run_server, wait_until
from tests.support.speech import RATE, encode_audio

QUESTION = {"prompt": "The tide", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
OWN_MOUNTS = ["unshare", "--mount", "--map-root-user"]


def answer(server):
    return fetch(f"{server.url}/v1/completions", QUESTION)[1]["choices"][0]["text"]


@pytest.fixture(scope="module")
def expected(random_checkpoint):
    with run_server(random_checkpoint("llama")) as server:
        return answer(server)


@pytest.fixture
def mounted(tmp_path):
    """Berth, with a real file system of its own: small, or read-only."""
    probe = ["sh", "-c", '"$@" mount -t tmpfs none "$0"', tmp_path, *OWN_MOUNTS]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs unshare and user namespaces")

    def berth(folder, options):
        folder.mkdir(exist_ok=True)
        what = '--bind "$0"' if options == "ro" else "-t tmpfs none"
        return [
            *OWN_MOUNTS,
            "sh",
            "-c",
            f'mount -o {options} {what} "$0" && exec "$@"',
            folder,
            *BERTH,
        ]

    return berth


def test_a_download_that_fills_the_disk(hub, mounted):
    berth = mounted(Path(hub.env["HF_HUB_CACHE"]), "size=160k")
    with run_server("org/open", env=hub.env, berth=berth, wait=False) as server:
        assert server.process.wait(120) == 1
        message = server.log.splitlines()[-1]
    assert "No space left" in message and "HF_HOME" in message


def test_a_conversion_that_fills_the_disk(folder, tmp_path, mounted, expected):
    cache = tmp_path / "small"
    env = {"BERTH_WEIGHT_CACHE": str(cache)}
    with run_server(folder, env=env, berth=mounted(cache, "size=16k")) as server:
        assert answer(server) == expected and "No space left" in server.log
        assert not list(Path(f"/proc/{server.process.pid}/root{cache}").glob("*.partial"))


def test_an_upload_that_fills_the_disk(whisper_tiny, tmp_path, mounted):
    def hear(seconds):
        file = encode_audio(np.zeros(seconds * RATE, np.float32))
        return server.client.audio.transcriptions.create(model="whisper", file=file)

    small = tmp_path / "small"
    options = {"env": {"TMPDIR": str(small)}, "berth": mounted(small, "size=512k")}
    with run_server(whisper_tiny, "--name", "whisper", "--grpc-port", "off", **options) as server:
        for seconds in (10, 60):  # the samples do not fit; the file itself does not
            with pytest.raises(openai.APIStatusError, match=r"507.*TMPDIR"):
                hear(seconds)
        assert isinstance(hear(1).text, str)


@pytest.mark.parametrize("is_offline", ["0", "1"])
def test_a_read_only_home(hub, tmp_path, mounted, expected, is_offline):
    home = tmp_path / "user"
    env = hub.env | {"HOME": str(home), "HF_HOME": str(home / "hf"), "XDG_CACHE_HOME": ""}
    env |= {"HF_HUB_CACHE": str(home / "hf/hub")}
    with run_server("org/open", env=env):
        pass
    env |= {"BERTH_WEIGHT_CACHE": "", "HF_HUB_OFFLINE": is_offline}
    with run_server("org/open", env=env, berth=mounted(home, "ro")) as server:
        assert answer(server) == expected and "Read-only file system" in server.log


def test_a_download_to_a_read_only_home(hub, mounted):
    berth = mounted(Path(hub.env["HF_HUB_CACHE"]), "ro")
    with run_server("org/open", env=hub.env, berth=berth, wait=False) as server:
        assert server.process.wait(120) == 1
        message = server.log.splitlines()[-1]
    assert "Read-only file system" in message and "HF_HOME" in message


def test_a_kill_during_a_download_and_then_no_network(hub, expected):
    hub.resume.clear()
    with run_server("org/open", env=hub.env, wait=False) as server:
        assert hub.stalled.wait(60)
        server.process.kill()
    hub.resume.set()
    with run_server("org/open", env=hub.env) as server:
        assert answer(server) == expected
    hub.close()
    with run_server("org/open", env=hub.env) as server:
        assert answer(server) == expected and "Using the cached copy" in server.log


def test_a_kill_during_a_conversion(smollm, server, tmp_path):
    env = {"BERTH_WEIGHT_CACHE": str(tmp_path)}
    with run_server(smollm, env=env, wait=False) as killed:
        wait_until(lambda: list(tmp_path.glob("*.partial")))
        for process in [*reversed(killed.descendants()), psutil.Process(killed.process.pid)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
    assert not list(tmp_path.glob("*.weights"))
    with run_server(smollm, env=env) as again:
        assert answer(again) == answer(server)
    assert not list(tmp_path.glob("*.partial"))


def test_two_servers_fill_one_cache(hub, tmp_path, expected):
    env = hub.env | {"BERTH_WEIGHT_CACHE": str(tmp_path / "weights")}
    hub.resume.clear()
    with (
        run_server("org/open", env=env, wait=False) as first,
        run_server("org/open", env=env, wait=False) as second,
    ):
        for server in (first, second):
            server.wait_for("built-in engine")  # the plan, which comes just before the weights
        hub.resume.set()
        for server in (first, second):
            server.wait_until_ready()
            assert answer(server) == expected
        assert (first.log + second.log).count("Converting the weights") == 1
