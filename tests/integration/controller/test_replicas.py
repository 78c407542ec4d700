"""Engines that die, hang, fork, ignore signals and lose their ports, as real processes."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support import fake_engine_program
from tests.support.servers import fetch, filter_alive, run_server, wait_until


def complete(server, prompt="a", **fields):
    """Send a completion request. The fake engine misbehaves if the prompt names a fault."""
    return fetch(f"{server.url}/v1/completions", {"prompt": prompt, **fields})


def test_a_restart_waits_until_the_whole_tree_is_gone(serve_fake_engine):
    with serve_fake_engine("unruly none") as (server, engine):
        (before,) = server.replicas()
        assert before["pid"] == engine.read_records("starts")[0]["pid"] and engine.read_records(
            "orphans"
        )
        os.kill(before["pid"], signal.SIGKILL)
        assert complete(server)[0] == 200  # The request has waited for the restart.
        assert engine.read_records("starts")[1]["survivors"] == []
        (after,) = server.replicas()
        assert (after["state"], after["restarts"], after["served"]) == ("ready", 1, 1)


def test_no_engine_process_survives_a_sigkill_of_the_server(serve_fake_engine):
    with serve_fake_engine("unruly") as (server, engine):
        processes = [*server.descendants(), psutil.Process(engine.read_records("orphans")[0])]
        server.process.kill()
        wait_until(lambda: not filter_alive(processes))


def test_an_engine_that_answers_probes_but_does_no_work_is_restarted(serve_fake_engine):
    with serve_fake_engine("hang none", "--stall-seconds", 1) as (server, _):
        assert complete(server)[0] == 200
        assert "--stall-seconds" in server.replicas()[0]["last_error"]


def test_a_frozen_engine_is_restarted_and_its_requests_go_to_another_replica(folder):
    with run_server(folder, "--replicas", 2, "--stall-seconds", 2) as server:
        os.kill(server.all_ready()[0]["pid"], signal.SIGSTOP)
        assert [complete(server)[0] for _ in range(3)] == [200] * 3
        wait_until(lambda: server.replicas()[0]["restarts"] == 1)


def test_a_stream_from_a_frozen_engine_ends_in_an_error(smollm):
    with run_server(smollm, "--stall-seconds", 1) as server:
        fields = {"prompt": "a", "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
        stream = server.client.completions.create(model=str(smollm), stream=True, **fields)
        os.kill(server.replicas()[0]["pid"], signal.SIGSTOP)
        with pytest.raises(openai.APIError, match="engine stopped"):
            list(stream)
        assert server.replicas()[0]["served"] == 0


def test_long_work_is_not_a_stall(smollm):
    with run_server(smollm, "--stall-seconds", 0.3) as server:
        assert complete(server, max_tokens=200, ignore_eos=True)[0] == 200
        assert server.replicas()[0]["restarts"] == 0


def test_an_engine_whose_port_is_taken_gets_another_and_its_key_is_not_leaked(
    serve_fake_engine, monkeypatch, tmp_path
):
    monkeypatch.setattr(fake_engine_program, "FOLDER", tmp_path)
    monkeypatch.setattr(fake_engine_program.Handler, "fault", "foreign")
    with serve_fake_engine("clash none", wait=False) as (server, engine):
        port = int(wait_until(lambda: engine.read_records("starts"))[0]["argv"][-1])
        with fake_engine_program.Server(
            ("127.0.0.1", port), fake_engine_program.Handler
        ) as other_program:
            threading.Thread(target=other_program.serve_forever, daemon=True).start()
            wait_until(lambda: (tmp_path / "leaks").exists() or engine.read_records("starts")[1:])
            engine.signal("taken")
            server.wait_until_ready()
            other_program.shutdown()
        assert complete(server)[1]["choices"][0]["text"] == str(
            engine.read_records("starts")[1]["pid"]
        )
        assert "found its port taken" in server.log
        assert set((tmp_path / "leaks").read_text().split()) == {"null"}


@pytest.mark.parametrize(
    ("fault", "advice"), [("crash", "Lower --context"), ("silent", "--start-seconds")]
)
def test_the_server_exits_with_status_1_if_every_replica_fails_to_start(
    serve_fake_engine, fault, advice
):
    with serve_fake_engine(fault, "--replicas", 2, "--start-seconds", 1, wait=False) as (
        server,
        engine,
    ):
        assert server.process.wait(60) == 1
        assert advice in server.log[server.log.index("berth: ") :] and "\x1b" not in server.log
        assert not any(
            start["env"]["LLAMA_API_KEY"] in server.log for start in engine.read_records("starts")
        )


def test_a_crash_loop_ends_in_the_failed_state(serve_fake_engine):
    with serve_fake_engine("brief crash") as (server, _):
        wait_until(lambda: server.replicas()[0]["state"] == "failed")
        (replica,) = server.replicas()
        assert replica["log_tail"][-1] == "CUDA error: out of memory" and replica["pid"] is None
        assert (complete(server)[0], fetch(f"{server.url}/health")[0]) == (503, 503)


def test_serving_begins_when_the_first_replica_is_ready(serve_fake_engine):
    with serve_fake_engine("silent none", "--replicas", 2) as (server, _):
        assert complete(server)[0] == 200
        assert sorted(replica["state"] for replica in server.replicas()) == ["ready", "starting"]


@pytest.mark.parametrize("fault", ["die", "error"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_with_no_output_yet_is_retried_on_another_replica(
    serve_fake_engine, fault, stream
):
    with serve_fake_engine(f"{fault} none", "--replicas", 2) as (server, engine):
        server.all_ready()
        for _ in range(2):
            answer = server.client.completions.create(model="m", prompt="a", stream=stream)
            assert (next(answer) if stream else answer).choices[0].text
        assert len(engine.read_records("requests")) >= 3


def test_a_request_that_crashes_engines_is_retried_only_once(serve_fake_engine):
    with serve_fake_engine("none", "--replicas", 3) as (server, engine):
        server.all_ready()
        assert complete(server, "poison")[0] == 502 and len(engine.read_records("requests")) == 2


def test_a_truncated_stream_ends_in_an_error(serve_fake_engine):
    with (
        serve_fake_engine("none") as (server, _),
        pytest.raises(openai.APIError, match="engine stopped"),
    ):
        list(server.client.completions.create(model="m", prompt="cut", stream=True))


def test_overload_gets_429_and_sigterm_drains(serve_fake_engine):
    with serve_fake_engine("none", "--max-queue", 2, "--drain-seconds", 100) as (server, engine):
        with ThreadPoolExecutor(6) as pool:
            held = [
                pool.submit(complete, server, "hold") for _ in range(6)
            ]  # The engine has four slots.
            wait_until(lambda: server.status()["models"][0]["queued"] == 2)
            with pytest.raises(openai.RateLimitError) as refusal:
                server.client.completions.create(model="m", prompt="a")
            assert refusal.value.response.headers["Retry-After"] == "1"

            server.process.terminate()
            wait_until(lambda: fetch(f"{server.url}/health")[0] == 503)
            assert complete(server)[0] == 503
            engine.signal("release")
            assert [answer.result()[0] for answer in held] == [200] * 6
        assert server.process.wait(60) == 0


def test_no_request_fails_while_one_of_two_replicas_is_killed_repeatedly(folder):
    with run_server(folder, "--replicas", 2) as server:
        done = threading.Event()

        def load(caller):
            statuses = []
            while not done.is_set():
                statuses.append(
                    complete(server, f"{caller} " * 40, max_tokens=100, ignore_eos=True)[0]
                )
            return statuses

        server.all_ready()
        with ThreadPoolExecutor(8) as pool:
            callers = [pool.submit(load, caller) for caller in range(8)]
            try:
                for kills in range(5):

                    def is_busy(kills=kills):
                        first = server.replicas()[0]
                        return first["restarts"] == kills and first["in_flight"] and first["pid"]

                    os.kill(wait_until(is_busy), signal.SIGKILL)
            finally:
                done.set()
        statuses = [status for caller in callers for status in caller.result()]
        assert len(statuses) > 40 and set(statuses) == {200}
