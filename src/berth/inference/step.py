"""The contract with an executor: a step and queries go in as plain data, candidates come out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

BLOCK_TOKENS = 16
MAX_SEQUENCES = 192  # that one step holds
MAX_TEXTS = 64  # that one step of an embedding model holds
NO_BLOCK = -1  # a table's entry for a block that a sliding window has left behind


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True)
class CacheKind:
    """Layers of one kind share a pool of blocks and a table for each sequence."""

    window: int | None = None


@dataclass
class Tables:
    """Where one pool keeps the step's rows."""

    slots: list[int] = field(default_factory=list)  # per row: block * BLOCK_TOKENS + offset
    starts: list[int] = field(default_factory=list)  # per row: its table's place in block_ids
    block_ids: list[int] = field(default_factory=list)
    copies: list[int] = field(default_factory=list)  # source, target, ...; made before any write


class Encoding(NamedTuple):
    """Of a model with an encoder."""

    stages: int
    positions: int  # of its output
    at_once: int  # outputs that there is room for
    context: int  # the decoder's


class Stage(NamedTuple):
    """One piece of the work that fills a request's cross-attention blocks: an encoder layer."""

    request_id: int
    number: int
    block_ids: Sequence[int]
    features: Any = None  # the encoder's input, as [frames, channels]


@dataclass
class Step:
    """One row for each token. A request's rows are adjacent, and their tables may share blocks."""

    tables: Mapping[CacheKind, Tables]
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    requests: list[int] = field(default_factory=list)  # per row: equal within a request
    output_rows: list[int] = field(default_factory=list)  # the rows that need logits
    cross: Tables = field(default_factory=Tables)  # read only, so it has no slots or copies
    stage: Stage | None = None


@dataclass(frozen=True, slots=True)
class Filters:
    """Changes to one row's scores, applied in the order of these fields."""

    biased: Sequence[int]
    biases: Sequence[float]
    repetition_penalty: float  # for tokens in the prompt or the output
    presence_penalty: float  # for tokens in the output
    frequency_penalty: float
    banned: Sequence[int]
    prompt: Sequence[int]
    output: Sequence[int]
    allowed: bytes | None = None  # a bit for each token, the lowest first; the rest are banned


@dataclass(frozen=True, slots=True)
class Mask:
    """Takes tokens out of a row before anything else, so the rest share all the probability."""

    banned: Sequence[int]
    banned_ranges: Sequence[tuple[int, int | None]]
    # If the tokens from this one on are together likelier than any one below it, only they remain.
    favoured_from: int | None = None


class Draw(NamedTuple):
    temperature: float
    top_k: int  # 0 for no limit
    top_p: float
    min_p: float
    uniform: float  # in [0, 1); the executor holds no random state


@dataclass(slots=True)
class Query:
    """What a decoder wants from one row of logits: the `count` best tokens, or one draw."""

    count: int = 1
    draw: Draw | None = None
    filters: Filters | None = None
    filter_logprobs: bool = False  # normalise before filtering, as transformers' beams do
    alternatives: int = 0  # how many of the unfiltered best to report as well
    mask: Mask | None = None
    reported: Sequence[int] = ()  # tokens whose log-probabilities are wanted too
    alignment: bool = False  # asks for the whole sequence's cross-attention scores


@dataclass(slots=True)
class Candidates:
    """Best first. Empty if the filters left nothing, or the logits were not numbers."""

    tokens: list[int]
    logprobs: list[float]  # the model's own, before filters and temperature
    scores: list[float]  # after filters
    alternatives: list[tuple[int, float]]
    reported: Sequence[float] = ()
    alignment: Any = None  # [watched heads, positions, encoder positions], before the softmax


class Branch(NamedTuple):
    """One sequence of a request's next step: an existing one, and what is appended to it."""

    parent: int
    tokens: Sequence[int]  # accepted draft tokens, if any, and then one new token


class DeviceFull(Exception):
    """A step ran out of the device's memory. Only what that step wrote is in doubt."""


class Executor(Protocol):
    @property
    def cache_kinds(self) -> Sequence[CacheKind]: ...

    def run(self, step: Step, queries: Sequence[tuple[int, Query]]) -> list[Candidates]:
        """Answers each query, which comes with its row's index in `step.output_rows`."""


class Loaded(Executor, Protocol):
    """An executor with a real model in it."""

    encoding: Encoding | None

    @property
    def description(self) -> str: ...


class Embedder(Protocol):
    description: str

    def hidden_states(self, texts: Sequence[Sequence[int]]) -> Any:
        """As [all of their tokens, hidden size]. The next call may overwrite them."""
