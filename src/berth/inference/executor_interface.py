"""The interface between the engine core and an executor.

In each step, the core passes a `ForwardBatch` and one `SamplingMetadata` for each row of logits
that it wants sampled. The executor returns one `SamplerOutput` for each. All three are plain data,
so the core never touches a tensor and logits never leave the device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

NO_BLOCK = -1  # The block table entry for a block that has left a sliding window.
NO_STATE = -1  # The source of a sequence's first run, whose recurrent state is all zeros.


@dataclass(frozen=True)
class KVCacheSpec:
    """A kind of attention layer. Layers with equal specs share a block pool and block tables."""

    sliding_window: int | None = None


@dataclass
class KVCacheMetadata:
    """Where a batch's tokens write to and read from one block pool.

    Attributes:
        slot_mapping: For each token, the slot of its key and value: block * BLOCK_SIZE + offset.
        table_starts: For each token, the index in `block_tables` where its sequence's table begins.
        block_tables: The block tables of all the sequences, concatenated.
        blocks_to_copy: Copy-on-write pairs, flattened as source, target, source, target. The
            executor makes these copies before it writes to the cache.
    """

    slot_mapping: list[int] = field(default_factory=list)
    table_starts: list[int] = field(default_factory=list)
    block_tables: list[int] = field(default_factory=list)
    blocks_to_copy: list[int] = field(default_factory=list)


class StateRun(NamedTuple):
    """Consecutive tokens of one sequence, which take a recurrent state from one slot to another.

    A slot holds one sequence's state in every recurrent layer. The target may be the source. The
    results are as if a batch's runs were executed in order, so a run may continue from the target
    of the run just before it. Requests may be executed in parallel: no slot that one request writes
    is read or written by another in the same batch.
    """

    first_token: int  # An index into the batch.
    num_tokens: int
    source_slot: int
    target_slot: int


class EncoderSpec(NamedTuple):
    """The sizes of an encoder-decoder model that the scheduler needs."""

    num_stages: int
    num_positions: int  # The length of the encoder's output.
    max_num_outputs: int  # How many encoder outputs the cross-attention cache holds.
    max_decoder_len: int


class EncoderStage(NamedTuple):
    """One step's share of a request's encoder, which is about one layer.

    Once all of its stages have run, `block_ids` hold the request's cross-attention keys and values.
    """

    request_id: int
    stage_index: int
    block_ids: Sequence[int]
    features: Any = None  # The encoder's input, with shape [frames, channels].


@dataclass
class ForwardBatch:
    """The input of one forward pass, in which prefill and decode tokens are mixed.

    Attributes:
        kv_metadata: The slots and block tables for each of the executor's KV cache specs.
        input_ids: The tokens. Those of one request are adjacent.
        positions: For each token, its position in its sequence.
        request_start_per_token: For each token, the index of its request's first token in the
            batch. The sequences of one request may share blocks, which attention can then read only
            once. Unlike vLLM's `query_start_loc`, it is only compared, to tell requests apart.
        logits_indices: The indices of the tokens that need logits.
        state_runs: For a model with recurrent layers, runs that cover the tokens in order.
        cross_kv_metadata: The cross-attention block tables. The decoder only reads these blocks,
            so there are no slots or copies. The tables are empty for a decoder-only model.
        encoder_stage: The encoder work to do in this step, if there is any.
    """

    kv_metadata: Mapping[KVCacheSpec, KVCacheMetadata]
    input_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    request_start_per_token: list[int] = field(default_factory=list)
    logits_indices: list[int] = field(default_factory=list)
    state_runs: list[StateRun] = field(default_factory=list)
    cross_kv_metadata: KVCacheMetadata = field(default_factory=KVCacheMetadata)
    encoder_stage: EncoderStage | None = None


@dataclass(frozen=True, slots=True)
class LogitsFilters:
    """The biases, penalties and bans for one row of logits, applied in the order of the fields."""

    bias_token_ids: Sequence[int]
    bias_values: Sequence[float]
    repetition_penalty: float  # Applies to the tokens of the prompt and of the output.
    presence_penalty: float  # Applies to the tokens of the output, as frequency_penalty does.
    frequency_penalty: float
    banned_token_ids: Sequence[int]
    prompt_token_ids: Sequence[int]
    output_token_ids: Sequence[int]
    grammar_bitmask: bytes | None = None  # A set bit allows a token. The lowest bit comes first.


@dataclass(frozen=True, slots=True)
class SuppressionMask:
    """Tokens to remove before the softmax, so that the others share all of the probability.

    Unlike `LogitsFilters`, a mask changes the reported log probabilities.

    Attributes:
        banned_token_ids: Single tokens to remove.
        banned_ranges: Half-open ranges of tokens to remove. An end of None is the vocabulary's end.
        favored_from: If the tokens from this id upward are together more likely than any single
            token below it, only they remain. Whisper uses this rule to force a timestamp.
    """

    banned_token_ids: Sequence[int]
    banned_ranges: Sequence[tuple[int, int | None]]
    favored_from: int | None = None


class RandomSamplingParams(NamedTuple):
    """The settings and the random number for sampling one token. Executors hold no random state."""

    temperature: float
    top_k: int  # 0 means no limit.
    top_p: float
    min_p: float
    uniform: float  # A random number in [0, 1).


@dataclass(slots=True)
class SamplingMetadata:
    """What to take from one row of logits: the best tokens, a random sample, or a given token.

    Attributes:
        num_candidates: How many of the best tokens to return, unless `random_sample` is set.
        apply_filters_to_logprobs: Whether `filters` apply to log probabilities instead of logits,
            as they do in transformers' beam search.
        num_top_logprobs: How many of the best unfiltered tokens to report as well.
        logprob_token_ids: Specific tokens whose log probabilities to report as well.
        return_alignment: Whether to return the whole sequence's cross-attention scores.
        scored_token_id: The prompt's next token, to return with its rank instead of choosing one.
            Of the other fields, only `num_top_logprobs` may be set beside it.
    """

    num_candidates: int = 1
    random_sample: RandomSamplingParams | None = None
    filters: LogitsFilters | None = None
    apply_filters_to_logprobs: bool = False
    num_top_logprobs: int = 0
    mask: SuppressionMask | None = None
    logprob_token_ids: Sequence[int] = ()
    return_alignment: bool = False
    scored_token_id: int | None = None


# An index into `ForwardBatch.logits_indices`, and what to take from it. An index may be repeated.
SamplingRow = tuple[int, SamplingMetadata]


@dataclass(slots=True)
class SamplerOutput:
    """The candidates chosen from one row of logits, best first.

    There are none if the filters banned every token, or if the logits were not finite.
    """

    token_ids: list[int]
    logprobs: list[float]  # The model's own, before filters and temperature.
    scores: list[float]  # The values after filters. Without filters, they equal `logprobs`.
    top_logprobs: list[tuple[int, float]]
    requested_logprobs: Sequence[float] = ()  # One for each of `logprob_token_ids`.
    alignment: Any = None  # [alignment heads, positions, encoder positions], before the softmax.
    rank: int = 0  # How many tokens are at least as likely as `scored_token_id`, itself included.


class DeviceOutOfMemory(Exception):
    """A step ran out of device memory. Only the cache slots that it was writing are invalid."""


class DraftHeadExecutor(Protocol):
    """Runs a model's own draft head, whose KV cache is in the model's pool for full attention.

    A hidden state is the executor's handle to one row. The model's next step invalidates it.
    """

    def get_hidden_state(self, row: int) -> Any:
        """Return the model's final hidden state for a token of its latest batch."""

    def roll_back(self, block: int, row: int) -> None:
        """Record that this token of the latest batch is the last in its block that was kept."""

    def execute_head(
        self, batch: ForwardBatch, hidden_states: Sequence[Any], rows: Sequence[SamplingRow]
    ) -> tuple[list[SamplerOutput], Sequence[Any]]:
        """Run the head, given the hidden state before each token of the batch.

        Return an output for each sampling row, and the head's own hidden state for that row.
        """


class Executor(Protocol):
    """Runs batches through a model, and owns the memory of the KV cache."""

    encoder_spec: EncoderSpec | None  # None for a decoder-only model.
    has_recurrent_state: bool

    @property
    def draft_head(self) -> DraftHeadExecutor | None:
        """The checkpoint's head for multi-token prediction, if it was loaded."""

    @property
    def description(self) -> str:
        """The kernels or the device in use, for the start-up message."""

    @property
    def kv_cache_specs(self) -> Sequence[KVCacheSpec]: ...

    def execute_model(
        self, batch: ForwardBatch, sampling_rows: Sequence[SamplingRow], /
    ) -> list[SamplerOutput]:
        """Run the batch, and return one output for each sampling row."""


class Embedder(Protocol):
    """Runs an encoder-only model, which needs no KV cache."""

    description: str

    def hidden_states(self, texts: Sequence[Sequence[int]]) -> Any:
        """Return an array of shape [total tokens, hidden size]. The next call may overwrite it."""
