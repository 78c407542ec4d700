"""The caches under faults: full and read-only disks, killed processes, and concurrent servers."""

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

REQUEST = {"prompt": "The tide", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
UNSHARE = ["unshare", "--mount", "--map-root-user"]


def generate_text(server):
    return fetch(f"{server.url}/v1/completions", REQUEST)[1]["choices"][0]["text"]


@pytest.fixture(scope="module")
def expected(random_checkpoint):
    with run_server(random_checkpoint("llama")) as server:
        return generate_text(server)


@pytest.fixture
def berth_with_mount(tmp_path):
    """Builds a command that runs Berth with a small or read-only file system over one folder."""
    probe = ["sh", "-c", '"$@" mount -t tmpfs none "$0"', tmp_path, *UNSHARE]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs unshare and user namespaces")

    def berth(folder, options):
        folder.mkdir(exist_ok=True)
        what = '--bind "$0"' if options == "ro" else "-t tmpfs none"
        return [
            *UNSHARE,
            "sh",
            "-c",
            f'mount -o {options} {what} "$0" && exec "$@"',
            folder,
            *BERTH,
        ]

    return berth


def test_a_download_that_fills_the_disk_suggests_hf_home(hub, berth_with_mount):
    berth = berth_with_mount(Path(hub.env["HF_HUB_CACHE"]), "size=160k")
    with run_server("org/open", env=hub.env, berth=berth, wait=False) as server:
        assert server.process.wait(120) == 1
        message = server.log.splitlines()[-1]
    assert "No space left" in message and "HF_HOME" in message


def test_a_full_weight_cache_falls_back_on_private_memory(
    folder, tmp_path, berth_with_mount, expected
):
    cache = tmp_path / "small"
    env = {"BERTH_WEIGHT_CACHE": str(cache)}
    with run_server(folder, env=env, berth=berth_with_mount(cache, "size=16k")) as server:
        assert generate_text(server) == expected and "No space left" in server.log
        assert not list(Path(f"/proc/{server.process.pid}/root{cache}").glob("*.partial"))


def test_an_upload_that_fills_the_disk_gets_507(whisper_tiny, tmp_path, berth_with_mount):
    def transcribe(seconds):
        file = encode_audio(np.zeros(seconds * RATE, np.float32))
        return server.client.audio.transcriptions.create(model="whisper", file=file)

    small = tmp_path / "small"
    options = {"env": {"TMPDIR": str(small)}, "berth": berth_with_mount(small, "size=512k")}
    with run_server(whisper_tiny, "--name", "whisper", "--grpc-port", "off", **options) as server:
        for seconds in (10, 60):  # First the samples do not fit, and then the upload does not.
            with pytest.raises(openai.APIStatusError, match=r"507.*TMPDIR"):
                transcribe(seconds)
        assert isinstance(transcribe(1).text, str)


@pytest.mark.parametrize("is_offline", ["0", "1"])
def test_a_cached_model_is_served_from_a_read_only_home(
    hub, tmp_path, berth_with_mount, expected, is_offline
):
    home = tmp_path / "user"
    env = hub.env | {"HOME": str(home), "HF_HOME": str(home / "hf"), "XDG_CACHE_HOME": ""}
    env |= {"HF_HUB_CACHE": str(home / "hf/hub")}
    with run_server("org/open", env=env):
        pass
    env |= {"BERTH_WEIGHT_CACHE": "", "HF_HUB_OFFLINE": is_offline}
    with run_server("org/open", env=env, berth=berth_with_mount(home, "ro")) as server:
        assert generate_text(server) == expected and "Read-only file system" in server.log


def test_a_download_to_a_read_only_cache_suggests_hf_home(hub, berth_with_mount):
    berth = berth_with_mount(Path(hub.env["HF_HUB_CACHE"]), "ro")
    with run_server("org/open", env=hub.env, berth=berth, wait=False) as server:
        assert server.process.wait(120) == 1
        message = server.log.splitlines()[-1]
    assert "Read-only file system" in message and "HF_HOME" in message


def test_a_kill_during_a_download_leaves_a_usable_cache(hub, expected):
    hub.resume.clear()
    with run_server("org/open", env=hub.env, wait=False) as server:
        assert hub.stalled.wait(60)
        server.process.kill()
    hub.resume.set()
    with run_server("org/open", env=hub.env) as server:
        assert generate_text(server) == expected
    hub.close()
    with run_server("org/open", env=hub.env) as server:
        assert generate_text(server) == expected and "Using the cached copy" in server.log


def test_a_kill_during_a_conversion_leaves_no_bad_weights(smollm, server, tmp_path):
    env = {"BERTH_WEIGHT_CACHE": str(tmp_path)}
    with run_server(smollm, env=env, wait=False) as killed:
        wait_until(lambda: list(tmp_path.glob("*.partial")))
        for process in [*reversed(killed.descendants()), psutil.Process(killed.process.pid)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
    assert not list(tmp_path.glob("*.weights"))
    with run_server(smollm, env=env) as again:
        assert generate_text(again) == generate_text(server)
    assert not list(tmp_path.glob("*.partial"))


def test_two_servers_that_share_a_cache_convert_the_weights_once(hub, tmp_path, expected):
    env = hub.env | {"BERTH_WEIGHT_CACHE": str(tmp_path / "weights")}
    hub.resume.clear()
    with (
        run_server("org/open", env=env, wait=False) as first,
        run_server("org/open", env=env, wait=False) as second,
    ):
        for server in (first, second):
            server.wait_for("built-in engine")  # The plan is printed just before the download.
        hub.resume.set()
        for server in (first, second):
            server.wait_until_ready()
            assert generate_text(server) == expected
        assert (first.log + second.log).count("Converting the weights") == 1
