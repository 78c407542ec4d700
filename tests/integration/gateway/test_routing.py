"""Many concurrent conversations, across replicas and ports of a real server."""

import json
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import run_berth, run_server


def find_free_ports(count):
    for first in range(6001, 30000, 100):
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return range(first, first + count)
    raise AssertionError("no ports")


@pytest.mark.parametrize("replicas", [1, 2])
def test_thirty_agents_on_eight_ports_are_balanced_and_hit_the_prefix_cache(smollm, replicas):
    ports = find_free_ports(8)

    def run_agent(number):
        url = f"http://127.0.0.1:{ports[number % 8]}/v1"
        client = openai.OpenAI(base_url=url, api_key="EMPTY", max_retries=0)
        messages = [{"role": "user", "content": f"{number}: what would you look up first?"}]
        for _ in range(2):
            answer = client.chat.completions.create(
                model=str(smollm),
                messages=messages,
                stop=["\n<tool_response>", "<tool_response>"],
                temperature=0.85,
                top_p=0.95,
                presence_penalty=1.1,
                logprobs=True,
                max_tokens=10000,
                extra_body={"min_tokens": 1, "stop_token_ids": [30]},  # a full stop, for brevity
            )
            messages.append({"role": "assistant", "content": answer.choices[0].message.content})
            messages.append({"role": "user", "content": "<tool_response>None.</tool_response>"})
        return answer.usage.prompt_tokens_details.cached_tokens

    options = ["--port", f"{ports[0]}-{ports[-1]}", "--replicas", replicas, "--context", 256]
    with run_server(smollm, *options) as server:
        server.all_ready()
        with ThreadPoolExecutor(30) as pool:
            cached = list(pool.map(run_agent, range(30)))
        served = [replica["served"] for replica in server.replicas()]
        assert sum(served) == 60 and min(served) >= 10
        assert sum(tokens >= 32 for tokens in cached) >= 20  # beyond the system prompt's block

        text = urllib.request.urlopen(f"{server.url}/metrics").read().decode()
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        (answered,) = (s for s in samples if s.name == "berth_requests_total")
        assert (answered.value, answered.labels["status"]) == (60, "200")
        assert any(s.labels.get("kind") == "cached" and s.value >= sum(cached) for s in samples)

        assert run_berth("status", "--port", ports[3]).stdout.count("ready") == replicas
        assert (
            json.loads(run_berth("status", "--url", server.url, "--json").stdout) == server.status()
        )
    assert run_berth("status", "--port", ports[0]).returncode == 1  # the server has stopped
