"""The contract with an executor: a step and queries go in as plain data, candidates come out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from berth.protocol.engine_limits import BLOCK_SIZE as BLOCK_SIZE
from berth.protocol.engine_limits import MAX_EMBEDDING_SEQS as MAX_EMBEDDING_SEQS
from berth.protocol.engine_limits import MAX_NUM_SEQS as MAX_NUM_SEQS
from berth.protocol.engine_limits import count_blocks as count_blocks

NO_BLOCK = -1  # a table's entry for a block that a sliding window has left behind


@dataclass(frozen=True)
class KVCacheSpec:
    """Layers of one kind share a pool of blocks and a table for each sequence."""

    sliding_window: int | None = None


@dataclass
class KVCacheMetadata:
    """Where one pool keeps the step's rows."""

    slot_mapping: list[int] = field(default_factory=list)  # per row: block * BLOCK_TOKENS + offset
    table_starts: list[int] = field(default_factory=list)  # per row: its table's place in block_ids
    block_tables: list[int] = field(default_factory=list)
    blocks_to_copy: list[int] = field(
        default_factory=list
    )  # source, target, ...; made before any write


class EncoderSpec(NamedTuple):
    """Of a model with an encoder."""

    num_stages: int
    num_positions: int  # of its output
    max_num_outputs: int  # outputs that there is room for
    max_decoder_len: int  # the decoder's


class EncoderStage(NamedTuple):
    """One piece of the work that fills a request's cross-attention blocks: an encoder layer."""

    request_id: int
    stage_index: int
    block_ids: Sequence[int]
    features: Any = None  # the encoder's input, as [frames, channels]


@dataclass
class ForwardBatch:
    """One row for each token. A request's rows are adjacent, and their tables may share blocks."""

    kv_metadata: Mapping[KVCacheSpec, KVCacheMetadata]
    input_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    request_starts: list[int] = field(default_factory=list)  # per row: equal within a request
    logits_indices: list[int] = field(default_factory=list)  # the rows that need logits
    cross_kv_metadata: KVCacheMetadata = field(
        default_factory=KVCacheMetadata
    )  # read only, so it has no slots or copies
    encoder_stage: EncoderStage | None = None


@dataclass(frozen=True, slots=True)
class LogitsFilters:
    """Changes to one row's scores, applied in the order of these fields."""

    bias_token_ids: Sequence[int]
    bias_values: Sequence[float]
    repetition_penalty: float  # for tokens in the prompt or the output
    presence_penalty: float  # for tokens in the output
    frequency_penalty: float
    banned_token_ids: Sequence[int]
    prompt_token_ids: Sequence[int]
    output_token_ids: Sequence[int]
    grammar_bitmask: bytes | None = (
        None  # a bit for each token, the lowest first; the rest are banned
    )


@dataclass(frozen=True, slots=True)
class SuppressionMask:
    """Takes tokens out of a row before anything else, so the rest share all the probability."""

    banned_token_ids: Sequence[int]
    banned_ranges: Sequence[tuple[int, int | None]]
    # If the tokens from this one on are together likelier than any one below it, only they remain.
    favored_from: int | None = None


class RandomSample(NamedTuple):
    temperature: float
    top_k: int  # 0 for no limit
    top_p: float
    min_p: float
    uniform: float  # in [0, 1); the executor holds no random state


@dataclass(slots=True)
class SamplingMetadata:
    """What a decoder wants from one row of logits: the `count` best tokens, or one draw."""

    num_candidates: int = 1
    random_sample: RandomSample | None = None
    filters: LogitsFilters | None = None
    filter_logprobs: bool = False  # normalise before filtering, as transformers' beams do
    num_top_logprobs: int = 0  # how many of the unfiltered best to report as well
    mask: SuppressionMask | None = None
    logprob_token_ids: Sequence[int] = ()  # tokens whose log-probabilities are wanted too
    return_alignment: bool = False  # asks for the whole sequence's cross-attention scores


@dataclass(slots=True)
class SamplerOutput:
    """Best first. Empty if the filters left nothing, or the logits were not numbers."""

    token_ids: list[int]
    logprobs: list[float]  # the model's own, before filters and temperature
    scores: list[float]  # after filters
    top_logprobs: list[tuple[int, float]]
    requested_logprobs: Sequence[float] = ()
    alignment: Any = None  # [watched heads, positions, encoder positions], before the softmax


class Branch(NamedTuple):
    """One sequence of a request's next step: an existing one, and what is appended to it."""

    parent: int
    tokens: Sequence[int]  # accepted draft tokens, if any, and then one new token


class DeviceOutOfMemory(Exception):
    """A step ran out of the device's memory. Only what that step wrote is in doubt."""


class Executor(Protocol):
    @property
    def kv_cache_specs(self) -> Sequence[KVCacheSpec]: ...

    def execute_model(
        self, step: ForwardBatch, queries: Sequence[tuple[int, SamplingMetadata]]
    ) -> list[SamplerOutput]:
        """Answers each query, which comes with its row's index in `step.output_rows`."""


class ModelRunner(Executor, Protocol):
    """An executor with a real model in it."""

    encoder_spec: EncoderSpec | None

    @property
    def description(self) -> str: ...


class Embedder(Protocol):
    description: str

    def hidden_states(self, texts: Sequence[Sequence[int]]) -> Any:
        """As [all of their tokens, hidden size]. The next call may overwrite them."""
