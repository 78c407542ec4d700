"""Prefix cache hit rates, and the gateway's CPU time: python -m benchmarks.gateway"""

import asyncio
import json
import random
import statistics
import sys
from pathlib import Path
from unittest import mock

import aiohttp
import psutil

import berth
from benchmarks import servers
from benchmarks.pairs import format_spread
from benchmarks.workloads import Prompts, Workload, download_model

_CONVERSATIONS, _TURNS, _CONCURRENCY = 32, 5, 12
_ROUNDS = 5


async def _hit_rate(url, seed):
    """Conversations share a system prompt, and vary in the lengths of their turns and pauses."""
    words = (Path(__file__).parent.parent / "LICENSE").read_text().split()
    cached = prompted = 0
    semaphore = asyncio.Semaphore(_CONCURRENCY)

    async def converse(session, number):
        nonlocal cached, prompted
        rng = random.Random(f"{seed} {number}")
        messages = [{"role": "system", "content": " ".join(words[100:125])}]
        async with semaphore:
            for _ in range(_TURNS):
                start = rng.randrange(len(words) - 50)
                text = " ".join(words[start : start + rng.randint(15, 50)])
                messages.append({"role": "user", "content": f"{seed}.{number}: {text}"})
                request = {
                    "messages": messages,
                    "max_tokens": rng.randint(2, 12),
                    "temperature": 0,
                }
                async with session.post("/v1/chat/completions", json=request) as response:
                    answer = json.loads(await response.read())
                messages.append(answer["choices"][0]["message"])
                prompted += answer["usage"]["prompt_tokens"]
                cached += answer["usage"]["prompt_tokens_details"]["cached_tokens"]
                await asyncio.sleep(rng.uniform(0, 0.5))

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        while any(r["state"] != "ready" for r in await _replicas(session)):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        await asyncio.gather(*(converse(session, number) for number in range(_CONVERSATIONS)))
        return cached / prompted, [replica["served"] for replica in await _replicas(session)]


async def _replicas(session):
    async with session.get("/status") as response:
        return (await response.json())["models"][0]["replicas"]


def _round_robin(candidates, preferred, sequences):
    return min(candidates, key=lambda candidate: candidate.last_chosen).number


def measure_routing():
    from berth.controller import pool

    model, single = download_model("HuggingFaceTB/SmolLM2-135M-Instruct"), None
    print("| Routing | Prompt tokens from the cache | Of one replica's | Requests on each |")
    print("|---|---|---|---|")
    sides = [("1 replica", 1, pool.choose_replica), ("4 replicas", 4, pool.choose_replica)]
    for title, replicas, choose in [*sides, ("4 replicas, round robin", 4, _round_robin)]:
        with (
            mock.patch.object(pool, "choose_replica", choose),
            berth.serve(model, replicas=replicas, port=0) as server,
        ):
            rate, served = asyncio.run(_hit_rate(server.url, seed=0))
        single = single or rate
        print(f"| {title} | {rate:.1%} | {rate / single:.1%} | {', '.join(map(str, served))} |")


def measure_cpu_time():
    model = download_model()
    setup = servers.Setup(
        "Berth",
        [sys.executable, "-m", "berth", "serve", model, "--port"],
        {"BERTH_SPECULATION": "off"},
    )
    print("| CPU time for a streamed token | Gateway | Engine | Share (range) |\n|---|---|---|---|")
    with servers.run_server(setup) as server:
        gateway, prompts = psutil.Process(server.pid), Prompts(model)
        processes = gateway, gateway.children()[0].children()[0]
        for clients, tokens in ((1, 256), (16, 64)):
            work, rounds = Workload("", 0, 16, tokens, clients), []
            for _ in range(1 + _ROUNDS):  # the first only warms up
                before = [_cpu_seconds(process) for process in processes]
                work.run(server.url, work.make_prompts(prompts))
                rounds.append([_cpu_seconds(p) - b for p, b in zip(processes, before, strict=True)])
            ours, theirs = (
                statistics.median(c) * 1000 / clients / tokens
                for c in zip(*rounds[1:], strict=True)
            )
            shares = [a / b for a, b in rounds[1:]]
            spread = format_spread(shares, ".1%")
            title = f"{clients} at once, {tokens} tokens each"
            print(f"| {title} | {ours:.2f} ms | {theirs:.1f} ms | {spread} |")


def _cpu_seconds(process):
    return sum(process.cpu_times()[:2])


if __name__ == "__main__":
    measure_routing()
    print()
    measure_cpu_time()
