"""The timed workloads. Both servers get the same prompts, and must generate every token."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from berth.client.connection import Connection
from berth.client.load_test import run_load


def download_model(name: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


class Prompts:
    """Passages of prose as token ids. Each has a unique first token, so none is a cache hit."""

    def __init__(self, model: Path) -> None:
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        prose = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
        self._prose = tokenizer.encode(prose).ids
        self._random = random.Random(0)
        self._first_tokens = iter(self._random.sample(range(1000, 30000), 20000))

    def take(self, tokens: int) -> list[int]:
        prose = self._prose * (1 + tokens // len(self._prose) * 2)
        start = self._random.randrange(len(prose) - tokens)
        return [next(self._first_tokens), *prose[start : start + tokens - 1]]


@dataclass(frozen=True)
class Workload:
    title: str
    target: float
    prompt_tokens: int
    new_tokens: int
    clients: int = 1
    width: int = 1
    times_decode_only: bool = False  # repeats one prompt, which stays in the prefix cache

    @property
    def times_first_token(self) -> bool:
        return self.new_tokens == 1

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.prompt_tokens, self.new_tokens, self.clients, self.width

    def warm_up(self, url: str, source: Prompts) -> None:
        short = replace(self, prompt_tokens=16, new_tokens=4, clients=1, times_decode_only=False)
        short.run(url, short.make_prompts(source))

    def make_prompts(self, source: Prompts) -> list[list[int]]:
        return [source.take(self.prompt_tokens) for _ in range(self.clients)]

    def format_result(self, seconds: float) -> str:
        if self.times_first_token:
            return f"{seconds * 1000:.0f} ms"
        return f"{self.clients * self.new_tokens / seconds:.1f} tokens/s"

    def run(self, url: str, prompts: list[list[int]]) -> float:
        """Returns the seconds from sending the requests to the end of the last answer."""
        bodies = list(map(self._body, prompts))
        outcomes, seconds = run_load(Connection(url, None), bodies, len(bodies), 3600)
        for outcome in outcomes:
            is_cached = outcome.cached_tokens and not self.times_decode_only
            prompt_tokens = outcome.usage.get("prompt_tokens")
            is_cut = prompt_tokens is not None and prompt_tokens not in map(len, prompts)
            if outcome.error or outcome.output_tokens != self.new_tokens or is_cached or is_cut:
                problem = outcome.error or outcome.usage
                raise RuntimeError(f"A server did not do the requested work: {problem}")
        if self.times_decode_only:
            decoding = outcomes[0].seconds - outcomes[0].arrivals[0]
            return decoding * self.new_tokens / (self.new_tokens - 1)
        return seconds

    def _body(self, prompt: list[int]) -> dict:
        body = {"prompt": prompt, "max_tokens": self.new_tokens, "temperature": 0}
        if self.width > 1:  # CTranslate2 cannot stream beams
            return body | {"num_beams": self.width, "min_tokens": self.new_tokens}
        return body | {
            "ignore_eos": True,
            # Some servers still stop at several of SmolLM2's first six special tokens.
            "logit_bias": {str(token_id): -100 for token_id in range(6)},
            "stream": True,
            "stream_options": {"include_usage": True},
        }
