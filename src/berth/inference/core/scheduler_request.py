"""What the scheduler keeps for each request, and what it decides for one in a step."""

from dataclasses import dataclass, field

from berth.inference.core.sequence import Chunk, Sequence
from berth.inference.core.step_time import Span

# After a partly accepted draft, a hybrid model computes the accepted tokens again. Up to this many
# uncomputed output tokens therefore do not count as a prefill.
_MAX_CATCH_UP = 32


@dataclass(eq=False)
class SchedulerRequest:
    """The scheduler's record of one request.

    Attributes:
        num_seqs: The most sequences that it can still have at once. The engine may lower this.
        num_cross_attn_blocks: How many blocks of the cross-attention cache its encoder fills. It
            is 0 for a decoder-only model, and then `cross_attn_blocks` stays empty.
        num_encoder_stages: How many encoder stages must run before the prompt.
        draft_token_ids: Proposed next tokens, for a request with one sequence. The scheduler cuts
            the list to what the next step has room to verify.
        unscored_positions: The prompt's positions whose logits are still needed, each to score the
            token after it. The engine raises the start, and the scheduler never skips past it.
        continues_turn: As in `EngineRequest`.
        shared_prefix_len: After a preemption, the number of leading tokens that all its sequences
            have in common. Only the first sequence recomputes them, and the others share them.
    """

    id: int
    prompt_token_ids: list[int]
    max_tokens: int
    num_seqs: int = 1
    cache_salt: bytes | None = b""
    num_encoder_stages: int = 0
    num_cross_attn_blocks: int = 0
    encoder_features: object = None
    draft_token_ids: list[int] = field(default_factory=list)
    unscored_positions: range = range(0)
    continues_turn: bool = False

    # Only the scheduler changes the fields below.
    sequences: list[Sequence] = field(default_factory=list)
    cross_attn_blocks: list[int] = field(default_factory=list)
    next_encoder_stage: int = 0
    shared_prefix_len: int | None = None
    num_cached_tokens: int = 0
    num_preemptions: int = 0

    @property
    def num_uncomputed(self) -> int:
        return sum(seq.num_uncomputed for seq in self.sequences)

    @property
    def is_decoding(self) -> bool:
        """Whether each sequence has only its last token left to compute."""
        return self.num_uncomputed == len(self.sequences)

    @property
    def is_prefilling(self) -> bool:
        """Whether it is computing its prompt, or recomputing its output after a preemption."""
        seq = self.sequences[0]
        return seq.num_computed < len(self.prompt_token_ids) or seq.num_uncomputed > _MAX_CATCH_UP


@dataclass
class ScheduledRequest:
    """One request's part of a step.

    Attributes:
        needs_logits: Whether the chunks reach the last token of every sequence. If so, the request
            gets one row of logits for each sequence and for each draft token.
        first_logits_row: The index of the first of those rows in the batch's logits.
        num_scored_tokens: How many of `request.unscored_positions` the chunks reach. Their rows of
            logits come just before `first_logits_row`.
    """

    request: SchedulerRequest
    chunks: list[Chunk]
    needs_logits: bool
    first_logits_row: int = 0
    num_scored_tokens: int = 0

    @property
    def num_tokens(self) -> int:
        return sum(num_tokens for _, num_tokens in self.chunks)

    @property
    def spans(self) -> list[Span]:
        """The positions that the chunks cover. They are valid until the step is committed."""
        return [(seq.num_computed, num_tokens) for seq, num_tokens in self.chunks]
