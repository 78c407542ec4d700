"""Sends concurrent requests to any OpenAI-compatible server, and measures its responses."""

import asyncio
import itertools
import json
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import aiohttp
import numpy as np

from berth.client.connection import CONNECT_SECONDS, Connection, ResponseError, read_events
from berth.errors import BerthError
from berth.protocol.sse import SSE_MEDIA_TYPE
from berth.utils.validation import Json

# Each word is one token in common vocabularies, so a prompt has about as many tokens as words.
_WORDS = """the of and to in is was for on that with as by at from it be are this have not or an
they which one you had but all were when we there can been has more if will would about up out so
what some time into only other new could them than first now people my made over did down way find
use may water long little very after words called just where most know get through back much go good
write our me man too any day same right look think also around another came come work three must"""
_PERCENTILES = (50, 90, 99)


@dataclass
class RequestResult:
    """The measurements of one request. Times are in seconds since it was sent."""

    seconds: float = 0
    arrivals: list[float] = field(default_factory=list)
    """The time of each streamed event that carried output."""
    usage: Json = field(default_factory=dict)
    error: str | None = None
    is_bad_request: bool = False
    """Whether the server refused the request with a 4xx status."""

    @property
    def output_tokens(self) -> int:
        """The server's own count, or else the number of events."""
        return int(self.usage.get("completion_tokens") or len(self.arrivals))

    @property
    def cached_tokens(self) -> int:
        return int((self.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


def generate_prompts(num_words: int, seed: int | None) -> Iterator[str]:
    """Yield random prompts. They are unlikely to share a prefix, so prefix caching cannot help."""
    generator, words = random.Random(seed), _WORDS.split()
    while True:
        yield " ".join(generator.choices(words, k=num_words))


def build_request_bodies(
    model: str,
    prompts: Iterator[str],
    max_tokens: int,
    beam_widths: Sequence[int],
    *,
    chat: bool,
    ignore_eos: bool,
) -> Iterator[Json]:
    """Yield a greedy streaming request for each prompt, cycling through the beam widths."""
    for prompt, beam_width in zip(prompts, itertools.cycle(beam_widths)):
        body: Json = {"model": model, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        body["stream_options"] = {"include_usage": True}
        body |= {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        # These two are not OpenAI's fields, so they are sent only when they are needed.
        if ignore_eos:
            body["ignore_eos"] = True
        if beam_width > 1:
            body["num_beams"] = beam_width
        yield body


def run_load(
    connection: Connection, bodies: Sequence[Json], num_clients: int, timeout_seconds: float = 600
) -> tuple[list[RequestResult], float]:
    """Send all the requests, and return their results and the total time in seconds.

    Each client sends its next request as soon as its previous one has ended.
    """
    unsent = iter(bodies)
    timeout = aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=timeout_seconds)

    async def run_client(session: aiohttp.ClientSession) -> list[RequestResult]:
        return [await _measure_request(connection, session, body) for body in unsent]

    async def run_clients() -> tuple[list[RequestResult], float]:
        async with connection.open_session(timeout) as session:
            start = time.perf_counter()
            results = await asyncio.gather(*(run_client(session) for _ in range(num_clients)))
            return list(itertools.chain(*results)), time.perf_counter() - start

    return asyncio.run(run_clients())


async def _measure_request(
    connection: Connection, session: aiohttp.ClientSession, body: Json
) -> RequestResult:
    result, start = RequestResult(), time.perf_counter()
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    try:
        async with connection.request(route, body, session) as response:
            if response.content_type == SSE_MEDIA_TYPE:
                async for event in read_events(response):
                    result.usage = event.get("usage") or result.usage
                    for _ in filter(_has_output, event.get("choices") or ()):
                        result.arrivals.append(time.perf_counter() - start)
            else:
                result.usage = json.loads(await response.read()).get("usage") or {}
    except ResponseError as error:
        result.error, result.is_bad_request = f"{error.status}: {error}", 400 <= error.status < 500
    except BerthError as error:
        result.error = str(error)
    result.seconds = time.perf_counter() - start
    return result


def _has_output(choice: Json) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(value for key, value in delta.items() if key != "role")


def summarize(results: Sequence[RequestResult], seconds: float) -> Json:
    """Return the throughput and latencies of the successful requests, as `bench --json` does."""
    succeeded = [result for result in results if not result.error]
    output_tokens = sum(result.output_tokens for result in succeeded)
    arrivals = [result.arrivals for result in succeeded if result.arrivals]
    gaps = [later - earlier for times in arrivals for earlier, later in itertools.pairwise(times)]
    return {
        "requests": len(results),
        "failed": len(results) - len(succeeded),
        "seconds": seconds,
        "requests_per_second": len(succeeded) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "prompt_tokens": sum(result.usage.get("prompt_tokens") or 0 for result in succeeded),
        "cached_tokens": sum(result.cached_tokens for result in succeeded),
        "output_tokens": output_tokens,
        "first_token_ms": _summarize_latencies([times[0] for times in arrivals]),
        "between_tokens_ms": _summarize_latencies(gaps),
        "request_ms": _summarize_latencies([result.seconds for result in succeeded]),
        "errors": dict(Counter(result.error for result in results if result.error)),
    }


def _summarize_latencies(seconds: Sequence[float]) -> dict[str, float] | None:
    """Return the mean, the percentiles and the maximum, in milliseconds."""
    if not seconds:
        return None
    milliseconds = 1000 * np.array(seconds)
    percentiles = {f"p{rank}": float(np.percentile(milliseconds, rank)) for rank in _PERCENTILES}
    return {"mean": float(milliseconds.mean()), **percentiles, "max": float(milliseconds.max())}
