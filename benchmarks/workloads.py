"""The timed workloads. Both servers get the same prompts, and must generate every token."""

import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks import shapes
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
    precision: str = "int8"
    gguf_type: str | None = None  # Berth then runs the same file as llama-server, as it is stored
    shape: shapes.Shape | None = None  # random weights to run, in place of SmolLM2-360M
    times_decode_only: bool = False  # repeats one prompt, which stays in the prefix cache

    @property
    def times_first_token(self) -> bool:
        return self.new_tokens == 1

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
            if outcome.error or outcome.output_tokens != self.new_tokens or is_cached:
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
            "stream": True,
            "stream_options": {"include_usage": True},
        }


WORKLOADS = {
    "single": Workload("1 client, 16 in, 128 out", 1.25, 16, 128),
    "int4": Workload("1 client, int4 against Q4_0", 1.15, 16, 128, precision="int4"),
    "batch": Workload("16 clients, 128 in, 64 out", 1.8, 128, 64, clients=16),
    "prompt": Workload("First token of a 512-token prompt", 1.5, 512, 1),
    "long": Workload("First token of a 4,096-token prompt", 1.5, 4096, 1),
    "deep": Workload("1 client at 4,096 tokens of context", 1.2, 4096, 48, times_decode_only=True),
    "width4": Workload("Width 4, 32 in, 64 out", 2.2, 32, 64, width=4),
    "width8": Workload("Width 8, 32 in, 64 out", 2.2, 32, 64, width=8),
}
_LLAMA = partial(Workload, shape=shapes.LLAMA_3B)
LARGE_WORKLOADS = {
    "3b": _LLAMA("3B shape, 1 client, 4 in, 32 out", 1.25, 4, 32),
    "3b-int4": _LLAMA("3B shape, 1 client, int4 against Q4_0", 1.15, 4, 32, precision="int4"),
}
for _type in ("Q4_K_M", "Q8_0"):
    _make = partial(_LLAMA, gguf_type=_type)
    LARGE_WORKLOADS |= {
        f"{_type}-single": _make(f"{_type}, 1 client, 8 in, 48 out", 1, 8, 48),
        f"{_type}-batch": _make(f"{_type}, 16 clients, 32 in, 24 out", 2, 32, 24, clients=16),
    }
# Each of these is compared with Berth at width 1, since llama-server has no beam search.
WIDTH_WORKLOADS = {}
for _name, _shape, _type in [
    ("qwen3.5", shapes.QWEN3_5_4B, "Q4_K_M"),
    ("gemma-4", shapes.GEMMA_4_E2B, "Q4_K_M"),
    ("gpt-oss", shapes.GPT_OSS_20B, "MXFP4_MOE"),
]:
    _make = partial(Workload, shape=_shape, gguf_type=_type)
    LARGE_WORKLOADS |= {
        f"{_name}-single": _make(f"{_name}, 1 client, 8 in, 48 out", 1.1, 8, 48),
        f"{_name}-prompt": _make(f"{_name}, first token of a 512-token prompt", 1.5, 512, 1),
        f"{_name}-batch": _make(f"{_name}, 16 clients, 32 in, 24 out", 2, 32, 24, clients=16),
    }
    WIDTH_WORKLOADS[f"{_name}-width"] = _make(f"{_name}, 8 in, 48 out", 1.6, 8, 48, width=4)
