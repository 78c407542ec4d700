"""Loads any server that has OpenAI's routes, and times its answers."""

import asyncio
import itertools
import json
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import aiohttp
import numpy as np

from berth.client.connection import Connection, Json, parse_error_message

# Each is one token in common vocabularies, so a prompt's length is about as asked.
_WORDS = """the of and to in is was for on that with as by at from it be are this have not or an
they which one you had but all were when we there can been has more if will would about up out so
what some time into only other new could them than first now people my made over did down way find
use may water long little very after words called just where most know get through back much go good
write our me man too any day same right look think also around another came come work three must"""
_PERCENTILES = (50, 90, 99)


@dataclass
class RequestResult:
    """Of one request. Times are from when it was sent."""

    seconds: float = 0
    arrivals: list[float] = field(default_factory=list)  # of each event with text
    usage: Json = field(default_factory=dict)
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        return int(self.usage.get("completion_tokens") or len(self.arrivals))

    @property
    def cached_tokens(self) -> int:
        return int((self.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


def generate_prompts(words: int, seed: int | None) -> Iterator[str]:
    """No two are likely to begin alike, so a prefix cache has nothing to give."""
    chance = random.Random(seed)
    while True:
        yield " ".join(chance.choices(_WORDS.split(), k=words))


def build_request_bodies(
    model: str,
    texts: Iterator[str],
    max_tokens: int,
    widths: Sequence[int],
    *,
    chat: bool,
    exact: bool,
) -> Iterator[Json]:
    """If `exact`, each asks for all of its tokens. Widths take turns."""
    for text, width in zip(texts, itertools.cycle(widths)):
        body: Json = {"model": model, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        body["stream_options"] = {"include_usage": True}
        body |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        body |= {"ignore_eos": True} if exact else {}
        yield body | ({"num_beams": width} if width > 1 else {})


def run_load(
    connection: Connection, bodies: Sequence[Json], clients: int, timeout_seconds: float = 600
) -> tuple[list[RequestResult], float]:
    """Each client sends its next request when its last has ended. Also returns the whole time."""

    async def client(session: aiohttp.ClientSession, unsent: Iterator[Json]) -> list[RequestResult]:
        return [await _send(session, connection.url, body) for body in unsent]

    async def run() -> tuple[list[RequestResult], float]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=connection.headers,
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=timeout_seconds),
        ) as session:
            unsent, started = iter(bodies), time.perf_counter()
            each = await asyncio.gather(*(client(session, unsent) for _ in range(clients)))
            return [*itertools.chain(*each)], time.perf_counter() - started

    return asyncio.run(run())


async def _send(session: aiohttp.ClientSession, url: str, body: Json) -> RequestResult:
    outcome, started = RequestResult(), time.perf_counter()
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    try:
        async with session.post(url + route, json=body, allow_redirects=False) as response:
            if response.status != 200:
                outcome.error = f"{response.status}: {parse_error_message(await response.read()) or response.reason}"
            elif response.content_type == "text/event-stream":
                await _read_events(response, outcome, started)
            else:
                outcome.usage = json.loads(await response.read()).get("usage") or {}
    except (aiohttp.ClientError, TimeoutError, ValueError, AttributeError) as error:
        outcome.error = str(error) or type(error).__name__
    outcome.seconds = time.perf_counter() - started
    return outcome


async def _read_events(
    response: aiohttp.ClientResponse, outcome: RequestResult, started: float
) -> None:
    has_ended = False
    async for line in response.content:
        if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
            has_ended = True
        elif line.startswith(b"data:"):
            event = json.loads(data)
            if "error" in event:
                raise ValueError(parse_error_message(data) or "The stream ended in an error.")
            outcome.usage = event.get("usage") or outcome.usage
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {}
                has_ended |= bool(choice.get("finish_reason"))
                if choice.get("text") or any(v for k, v in delta.items() if k != "role"):
                    outcome.arrivals.append(time.perf_counter() - started)
    if not has_ended:
        raise ValueError("The stream was cut short.")


def summarize(outcomes: Sequence[RequestResult], seconds: float) -> Json:
    good = [outcome for outcome in outcomes if not outcome.error]
    output_tokens = sum(outcome.output_tokens for outcome in good)
    times = {
        "first_token_ms": [outcome.arrivals[0] for outcome in good if outcome.arrivals],
        "between_tokens_ms": [b - a for outcome in good for a, b in pairwise(outcome.arrivals)],
        "request_ms": [outcome.seconds for outcome in good],
    }
    return {
        "requests": len(outcomes),
        "failed": len(outcomes) - len(good),
        "seconds": seconds,
        "requests_per_second": len(good) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "prompt_tokens": sum(outcome.usage.get("prompt_tokens") or 0 for outcome in good),
        "cached_tokens": sum(outcome.cached_tokens for outcome in good),
        "output_tokens": output_tokens,
        **{name: _spread(values) for name, values in times.items()},
        "errors": dict(Counter(outcome.error for outcome in outcomes if outcome.error)),
    }


def _spread(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = 1000 * np.array(seconds)
    spread = {f"p{rank}": float(np.percentile(values, rank)) for rank in _PERCENTILES}
    return {"mean": float(values.mean()), **spread, "max": float(values.max())}
