"""The work that is timed. Both sides get the same prompts, and must do all of it."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from tokenizers import Tokenizer


class Prompts:
    """Passages of prose as token ids, each led by a token that no other prompt begins with."""

    def __init__(self, model: Path) -> None:
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        prose = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
        self._prose = tokenizer.encode(prose).ids
        self._random = random.Random(0)
        self._leaders = iter(self._random.sample(range(1000, 30000), 20000))

    def take(self, tokens: int) -> list[int]:
        start = self._random.randrange(len(self._prose) - tokens)
        return [next(self._leaders), *self._prose[start : start + tokens - 1]]


@dataclass(frozen=True)
class Workload:
    title: str
    target: float
    prompt_tokens: int
    new_tokens: int
    clients: int = 1
    width: int = 1

    @property
    def times_first_token(self) -> bool:
        return self.new_tokens == 1

    def prompts(self, source: Prompts) -> list[list[int]]:
        return [source.take(self.prompt_tokens) for _ in range(self.clients)]

    def figure(self, seconds: float) -> str:
        if self.times_first_token:
            return f"{seconds * 1000:.0f} ms"
        return f"{self.clients * self.new_tokens / seconds:.1f} tokens/s"

    def seconds(self, url: str, prompts: list[list[int]]) -> float:
        """From sending the requests to the end of the last answer."""
        return asyncio.run(self._time(url, prompts))

    async def _time(self, url: str, prompts: list[list[int]]) -> float:
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            start = time.perf_counter()
            await asyncio.gather(*(self._complete(session, prompt) for prompt in prompts))
            return time.perf_counter() - start

    async def _complete(self, session: aiohttp.ClientSession, prompt: list[int]) -> None:
        request = {"prompt": prompt, "max_tokens": self.new_tokens, "temperature": 0}
        if self.width > 1:  # CTranslate2 cannot stream beams
            request |= {"num_beams": self.width, "min_tokens": self.new_tokens}
        else:
            request |= {
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        async with session.post("/v1/completions", json=request) as response:
            body = await response.read()
        if self.width == 1:
            body = [line for line in body.splitlines() if line.startswith(b"data: {")][-1][6:]
        usage = json.loads(body)["usage"]
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        if usage["completion_tokens"] != self.new_tokens or cached:
            raise RuntimeError(f"a server did other work than was asked: {usage}")


WORKLOADS = {
    "single": Workload("1 client, 16 in, 128 out", 1.0, 16, 128),
    "batch": Workload("16 clients, 128 in, 64 out", 1.4, 128, 64, clients=16),
    "prompt": Workload("First token of a 512-token prompt", 1.2, 512, 1),
    "beams": Workload("Width 4, 32 in, 64 out", 1.5, 32, 64, width=4),
}
