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


def ask(server, prompt="a", **fields):
    return fetch(f"{server.url}/v1/completions", {"prompt": prompt, **fields})


def test_a_restart_waits_until_the_whole_tree_is_gone(faulty):
    with faulty("unruly none") as (server, engine):
        (before,) = server.replicas()
        assert before["pid"] == engine.read_records("starts")[0]["pid"] and engine.read_records(
            "orphans"
        )
        os.kill(before["pid"], signal.SIGKILL)
        assert ask(server)[0] == 200  # it waited for the restart
        assert engine.read_records("starts")[1]["survivors"] == []
        (after,) = server.replicas()
        assert (after["state"], after["restarts"], after["served"]) == ("ready", 1, 1)


def test_nothing_survives_berths_own_sigkill(faulty):
    with faulty("unruly") as (server, engine):
        processes = [*server.descendants(), psutil.Process(engine.read_records("orphans")[0])]
        server.process.kill()
        wait_until(lambda: not filter_alive(processes))


def test_one_that_answers_probes_and_does_no_work_is_restarted(faulty):
    with faulty("hang none", "--stall-seconds", 1) as (server, _):
        assert ask(server)[0] == 200
        assert "produced nothing" in server.replicas()[0]["last_error"]


def test_a_frozen_engine_is_left_and_its_request_goes_elsewhere(folder):
    with run_server(folder, "--replicas", 2, "--stall-seconds", 2) as server:
        os.kill(server.all_ready()[0]["pid"], signal.SIGSTOP)
        assert [ask(server)[0] for _ in range(3)] == [200] * 3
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
        assert ask(server, max_tokens=200, ignore_eos=True)[0] == 200
        assert server.replicas()[0]["restarts"] == 0


def test_a_port_that_a_stranger_took(faulty, monkeypatch, tmp_path):
    monkeypatch.setattr(fake_engine_program, "HOME", tmp_path)
    monkeypatch.setattr(fake_engine_program.Handler, "fault", "stranger")
    with faulty("clash none", wait=False) as (server, engine):
        port = int(wait_until(lambda: engine.read_records("starts"))[0]["argv"][-1])
        with fake_engine_program.Server(
            ("127.0.0.1", port), fake_engine_program.Handler
        ) as stranger:
            threading.Thread(target=stranger.serve_forever, daemon=True).start()
            wait_until(lambda: (tmp_path / "leaks").exists() or engine.read_records("starts")[1:])
            engine.signal("taken")
            server.wait_until_ready()
            stranger.shutdown()
        assert ask(server)[1]["choices"][0]["text"] == str(engine.read_records("starts")[1]["pid"])
        assert "found its port taken" in server.log
        assert set((tmp_path / "leaks").read_text().split()) == {"null"}


@pytest.mark.parametrize(
    ("fault", "words"), [("crash", "Likely cause: it ran out of memory"), ("silent", "was silent")]
)
def test_if_all_fail_at_the_start_the_status_is_1(faulty, fault, words):
    with faulty(fault, "--replicas", 2, "--start-seconds", 1, wait=False) as (server, engine):
        assert server.process.wait(60) == 1
        assert words in server.log[server.log.index("berth: ") :] and "\x1b" not in server.log
        assert not any(
            start["env"]["LLAMA_API_KEY"] in server.log for start in engine.read_records("starts")
        )


def test_a_crash_loop_ends_in_the_failed_state(faulty):
    with faulty("brief crash") as (server, _):
        wait_until(lambda: server.replicas()[0]["state"] == "failed")
        (replica,) = server.replicas()
        assert replica["log_tail"][-1] == "CUDA error: out of memory" and replica["pid"] is None
        assert (ask(server)[0], fetch(f"{server.url}/health")[0]) == (503, 503)


def test_serving_begins_with_the_first_that_is_ready(faulty):
    with faulty("silent none", "--replicas", 2) as (server, _):
        assert ask(server)[0] == 200
        assert sorted(replica["state"] for replica in server.replicas()) == ["ready", "starting"]


@pytest.mark.parametrize("fault", ["die", "error"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_has_sent_nothing_is_tried_elsewhere(faulty, fault, stream):
    with faulty(f"{fault} none", "--replicas", 2) as (server, engine):
        server.all_ready()
        for _ in range(2):
            answer = server.client.completions.create(model="m", prompt="a", stream=stream)
            assert (next(answer) if stream else answer).choices[0].text
        assert len(engine.read_records("requests")) >= 3


def test_but_only_once(faulty):
    with faulty("none", "--replicas", 3) as (server, engine):
        server.all_ready()
        assert ask(server, "poison")[0] == 502 and len(engine.read_records("requests")) == 2


def test_a_stream_that_just_stops_ends_in_an_error(faulty):
    with faulty("none") as (server, _), pytest.raises(openai.APIError, match="engine stopped"):
        list(server.client.completions.create(model="m", prompt="cut", stream=True))


def test_overload_gets_429_and_sigterm_drains(faulty):
    with faulty("none", "--max-queue", 2, "--drain-seconds", 100) as (server, engine):
        with ThreadPoolExecutor(6) as pool:
            held = [pool.submit(ask, server, "hold") for _ in range(6)]  # it has four slots
            wait_until(lambda: server.status()["models"][0]["queued"] == 2)
            with pytest.raises(openai.RateLimitError) as refusal:
                server.client.completions.create(model="m", prompt="a")
            assert refusal.value.response.headers["Retry-After"] == "1"

            server.process.terminate()
            wait_until(lambda: fetch(f"{server.url}/health")[0] == 503)
            assert ask(server)[0] == 503
            engine.signal("release")
            assert [answer.result()[0] for answer in held] == [200] * 6
        assert server.process.wait(60) == 0


def test_no_request_fails_while_one_of_two_is_killed_again_and_again(folder):
    with run_server(folder, "--replicas", 2) as server:
        done = threading.Event()

        def load(caller):
            statuses = []
            while not done.is_set():
                statuses.append(ask(server, f"{caller} " * 40, max_tokens=100, ignore_eos=True)[0])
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
