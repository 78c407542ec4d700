"""Sends mixed requests while replicas are killed and frozen. See docs/contributing/setup.md."""

import argparse
import contextlib
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from berth.http.server import KEEP_ALIVE_SECONDS
from tests.soak.workload import StreamFailed, build_workload
from tests.support import checkpoints, speech
from tests.support.servers import engine_url, fetch, filter_alive, run_server, wait_until

CLIENTS = 6
STALL_SECONDS = 8
MAX_MEMORY_GROWTH = 1.1


def ready_replicas(server):
    """If all are ready, return each model's two replicas. Only the second is ever killed."""
    models = [model["replicas"] for model in server.status()["models"]]
    return models if all(r["state"] == "ready" for model in models for r in model) else None


def inject_faults(server, stop, counts):
    rng = random.Random(0)
    while not stop.wait(rng.uniform(3, 15)):
        number = rng.randrange(2)
        spared, victim = wait_until(lambda: ready_replicas(server))[number]
        fault = rng.choice(["kill", "kill", "freeze", "pause"])
        counts[fault] += 1
        if fault == "pause":
            os.kill(spared["pid"], signal.SIGSTOP)
            time.sleep(STALL_SECONDS / 4)
            os.kill(spared["pid"], signal.SIGCONT)
            continue
        engine = psutil.Process(victim["pid"])
        engine.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        wait_until(lambda engine=engine: not engine.is_running() or stop.is_set())
        with contextlib.suppress(psutil.NoSuchProcess):  # An idle engine is not watched.
            engine.resume()


def run_client(work, seed, stop):
    rng, counts = random.Random(seed), Counter()
    while not stop.is_set():
        kind, send, expected = rng.choice(work)
        try:
            outcome = "right" if (answer := send()) == expected else f"WRONG: {answer!r}"
        except StreamFailed:
            outcome = "clear error"
        except Exception as error:
            outcome = f"WRONG: {error!r}"
        counts[kind, outcome] += 1
    return counts


def run(server, work, seconds, faults=None):
    stop = threading.Event()
    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        clients = [pool.submit(run_client, work, f"{seconds} {n}", stop) for n in range(CLIENTS)]
        injector = faults is not None and pool.submit(inject_faults, server, stop, faults)
        try:
            time.sleep(seconds)
        finally:
            stop.set()
    if injector:
        injector.result()
    return sum((client.result() for client in clients), Counter())


def fill_caches(work):
    """Send each replica as many requests at once as it will get while the other is down.

    A KV cache becomes resident only as it is used, which would otherwise look like a leak.
    """
    with ThreadPoolExecutor(4 * CLIENTS) as pool:
        for kind in ("speech", "beams"):
            same_kind = [send for own, send, _ in work if own == kind]
            list(pool.map(lambda send: send(), same_kind * CLIENTS))


def measure_resources(server):
    """Measure the idle server, once its keep-alive connections have closed."""
    time.sleep(KEEP_ALIVE_SECONDS + 5)
    models = wait_until(lambda: ready_replicas(server))
    every = [replica for model in models for replica in model]
    found = {
        "processes": len(server.descendants()),
        "requests in flight": sum(replica["in_flight"] for replica in every),
        "cache blocks held": sum(
            fetch(f"{engine_url(replica['pid'])}/health")[1]["held_blocks"] for replica in every
        ),
    }
    pids = {
        "gateway": server.process.pid,
        "text": models[0][0]["pid"],
        "speech": models[1][0]["pid"],
    }
    for name, process in zip(pids, map(psutil.Process, pids.values()), strict=True):
        found[f"{name}: pid"] = process.pid
        found[f"{name}: descriptors"] = process.num_fds()
        found[f"{name}: MB"] = process.memory_info().rss // 10**6
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = parser.parse_args().minutes * 60
    models = [checkpoints.download(checkpoints.SMALL), checkpoints.download(speech.TINY)]
    options = ["--name", "text", "--name", "speech", "--replicas", 2, "--grpc-port", 0]
    options += ["--context", 1024, "--kv-tokens", 2304, "--stall-seconds", STALL_SECONDS]
    with run_server(*models, *options) as server:
        server.grpc_address = "127.0.0.1:" + server.wait_for(r"gRPC is on port (\d+)")[1]
        server.client = server.client.with_options(timeout=180)
        wait_until(lambda: ready_replicas(server))
        work = [(kind, send, send()) for kind, send in build_workload(server)]
        fill_caches(work)
        counts, faults = run(server, work, seconds / 10), Counter()
        before = measure_resources(server)
        counts += run(server, work, seconds, faults)
        after = measure_resources(server)
        processes = server.descendants()

    print("Faults:", dict(faults))
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{count:6} {kind}: {outcome}")
    failures = [outcome for _, outcome in counts if outcome.startswith("WRONG")]
    for name, start in before.items():
        is_stable = (
            after[name] <= start * MAX_MEMORY_GROWTH if "MB" in name else after[name] == start
        )
        print(f"{name}: {start} -> {after[name]}")
        if not is_stable:
            failures.append(name)
    if after["cache blocks held"]:
        failures.append("KV cache blocks are still held")
    failures += [f"{process} outlived the server" for process in filter_alive(processes)]
    sys.exit(f"Failed: {failures}" if failures else 0)


main()
