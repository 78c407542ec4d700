"""Loading, eviction and unloading on a real server, with real engines."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.servers import (
    berth_with_free_memory,
    fetch,
    filter_alive,
    run_berth,
    run_server,
    wait_until,
)

KEY, ADMIN = {"Authorization": "Bearer key"}, {"Authorization": "Bearer admin"}
MODEL_BYTES = 130 * 2**20  # An engine with a tiny model needs about 90 MiB.
MEMORY_FOR_TWO = berth_with_free_memory(2 * MODEL_BYTES)


@pytest.fixture
def three_models(random_checkpoint, tmp_path):
    """Write a deployment of the models a, b and c. A keyword gives one model extra settings."""

    def write(**settings):
        variants = {"a": "llama", "b": "qwen2", "c": "mistral"}
        entries = [
            f"- {{source: {random_checkpoint(variant)}, name: {name}, {settings.get(name, '')}}}\n"
            for name, variant in variants.items()
        ]
        (tmp_path / "three_models.yaml").write_text("".join(["models:\n", *entries]))
        return tmp_path / "three_models.yaml"

    return write


def complete(server, name, headers=None, **fields):
    body = {"model": name, "prompt": "Hi", "temperature": 0, "max_tokens": 6} | fields
    status, answer = fetch(f"{server.url}/v1/completions", body, headers)
    assert status == 200, answer
    return answer["choices"][0]["text"]


def loaded_models(server):
    return [model["name"] for model in server.status()["models"] if model["state"] != "unloaded"]


def has_work(server, index):
    model = server.status()["models"][index]
    return model["queued"] or any(replica["in_flight"] for replica in model["replicas"])


def engine_processes(server):
    def is_engine(process):
        with contextlib.suppress(Exception):
            return process.cmdline()[2:4] == ["-m", "berth.inference"]

    return [process for process in filter_alive(server.descendants()) if is_engine(process)]


@contextlib.contextmanager
def under_load(server, *names):
    """Keep sending requests, and yield each model's set of answers. Raise if any request failed."""
    stop, answers = threading.Event(), {name: set() for name in names}

    def client(name):
        while not stop.is_set():
            answers[name].add(complete(server, name))

    with ThreadPoolExecutor(2 * len(names)) as pool:
        clients = [pool.submit(client, name) for name in names * 2]
        try:
            yield answers
        finally:
            stop.set()
        for each in clients:
            each.result()


def test_three_models_are_swapped_in_memory_for_two(three_models):
    with run_server(three_models(), berth=MEMORY_FOR_TWO) as server:
        assert server.log.count("(loads on demand)") and not engine_processes(server)
        assert [model.id for model in server.client.models.list()] == ["a", "b", "c"]
        with ThreadPoolExecutor(8) as pool:
            assert len(set(pool.map(complete, [server] * 8, "a" * 8))) == 1
        assert server.log.count("Starting 1 replica of a") == 1
        for name in "bac":
            complete(server, name)
        assert loaded_models(server) == ["a", "c"]

        def has_swapped_four_times():
            assert len(engine_processes(server)) <= 2
            return server.log.count("Unloaded") >= 4

        with under_load(server, *"abc") as answers:
            wait_until(has_swapped_four_times)
        assert [len(each) for each in answers.values()] == [1, 1, 1]
        assert len(set.union(*answers.values())) == 3


def test_a_pinned_model_stays_loaded_and_an_idle_one_is_unloaded(three_models):
    file = three_models(a="pinned: true", c="idle_seconds: 0.2")
    with run_server(file, "--max-loaded", 2) as server:
        server.wait_for("^Serving a ")
        pid = server.replicas()[0]["pid"]
        for name in "bc":
            complete(server, name)
        server.wait_for("Unloaded c, after 0.2 s idle")
        assert loaded_models(server) == ["a"] and [
            engine.pid for engine in engine_processes(server)
        ] == [pid]


def test_a_busy_model_finishes_its_requests_before_it_is_evicted(three_models):
    with run_server(three_models(), "--max-loaded", 1, "--kv-tokens", "16k") as server:
        long = {"max_tokens": 400, "n": 32, "extra_body": {"ignore_eos": True}}
        stream = server.client.completions.create(model="a", prompt="Hi", stream=True, **long)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(complete, server, "b")
            assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 32
            waiting.result()
        assert loaded_models(server) == ["b"]


@pytest.mark.parametrize("room", [2, 1])
def test_a_reload_with_new_options_fails_no_request(folder, room):
    with run_server(
        folder, "--name", "a", berth=berth_with_free_memory(room * MODEL_BYTES)
    ) as server:
        before = server.replicas()[0]["pid"]
        with under_load(server, "a") as answers:
            done = run_berth("load", "a", "--context", 64, "--device", "cpu", "--url", server.url)
            assert done.returncode == 0, done.stderr
            refused = run_berth("load", "a", "--device", "cuda:7", "--url", server.url)
            assert refused.returncode == 2 and "cuda:7" in refused.stderr
        assert len(answers["a"]) == 1 and server.status()["models"][0]["context"] == 64
        assert [engine.pid != before for engine in engine_processes(server)] == [True]
        assert ("new replicas are ready" in server.log) == (room == 2)


def test_a_model_that_is_unloaded_while_it_waits_for_room_can_load_again(three_models):
    with run_server(three_models(), "--max-loaded", 1) as server, ThreadPoolExecutor() as pool:
        complete(server, "a")
        (frozen,) = engine_processes(server)
        frozen.suspend()
        waiting = []
        for index, name in enumerate("abc"):  # a is busy, b waits for it, and c waits behind b
            waiting.append(pool.submit(complete, server, name))
            wait_until(partial(has_work, server, index))
        waiting.append(pool.submit(fetch, f"{server.url}/v1/unload", {"model": "c"}))
        wait_until(lambda: "c" not in loaded_models(server))
        frozen.resume()
        for each in waiting:
            each.result()
        complete(server, "c")
        assert loaded_models(server) == ["c"] and len(engine_processes(server)) == 1


def test_a_model_that_cannot_load_gives_the_cause_and_does_not_affect_others(
    folder, random_checkpoint
):
    names = ["--name", "bad", "--name", "good"]
    with run_server(folder, random_checkpoint("qwen2"), *names, "--on-demand") as server:
        original = (folder / "tokenizer.json").read_text()
        (folder / "tokenizer.json").write_text("{")
        status, body = fetch(f"{server.url}/v1/completions", {"model": "bad", "prompt": "a"})
        assert (status, body["error"]["code"]) == (503, "model_failed")
        assert "tokenizer.json" in body["error"]["message"]
        assert "tokenizer.json" in server.status()["models"][0]["last_error"]
        complete(server, "good")
        assert fetch(f"{server.url}/health")[0] == 200
        (folder / "tokenizer.json").write_text(original)
        assert run_berth("load", "bad", "--url", server.url).returncode == 0
        complete(server, "bad")


def test_load_and_unload_routes_enforce_the_api_and_admin_keys(folder, random_checkpoint, tmp_path):
    other = str(shutil.copytree(random_checkpoint("qwen2"), tmp_path / "other"))
    keys = {"BERTH_API_KEY": "key", "BERTH_ADMIN_KEY": "admin"}
    with run_server(folder, "--name", "user.a", "--on-demand", env=keys) as server:
        api = f"{server.url}/api/v1"
        assert fetch(f"{api}/load", {"model_name": "a"})[0] == 401
        assert fetch(f"{api}/load", {"model_name": "a"}, KEY)[1]["status"] == "success"
        assert fetch(f"{api}/completions", {"model": other, "prompt": "a"}, ADMIN)[0] == 404
        for route, body in (
            ("load", {"model_name": other}),
            ("load", {"model_name": "a", "ctx_size": 64}),
            ("unload", {}),
        ):
            assert fetch(f"{api}/{route}", body, KEY)[0] == 403
        for body in ({"engine_path": "/bin/sh"}, {"ctx_size": "many"}, {"save_options": True}):
            assert fetch(f"{api}/load", {"model_name": other} | body, ADMIN)[0] == 400

        body = {"model_name": other, "name": "b", "ctx_size": 64, "pinned": True}
        assert fetch(f"{api}/load", body, ADMIN)[0] == 200
        complete(server, "b", KEY)
        health = fetch(f"{api}/health", None, KEY)[1]
        assert health["model_loaded"] == "b"
        assert [model["pinned"] for model in health["all_models_loaded"]] == [False, True]
        assert "BERTH_ADMIN_KEY" not in engine_processes(server)[0].environ()

        assert run_berth("unload", "--all", "--url", server.url, env=keys).returncode == 0
        assert not engine_processes(server)
        assert [card["id"] for card in fetch(f"{api}/models", None, KEY)[1]["data"]] == ["user.a"]
        complete(server, "a", KEY)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://pages.example"},
        {"Host": "pages.example"},
        {"X-Forwarded-Proto": "https"},
        {"Host": "box.local"},
    ],
)
def test_without_keys_only_a_local_client_may_add_a_model(server, folder, headers):
    assert fetch(f"{server.url}/v1/load", {"model": str(folder)}, headers)[0] == 403
