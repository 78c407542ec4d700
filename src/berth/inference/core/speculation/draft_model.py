"""Speculation with a draft model: a small model that has the target model's vocabulary."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

from berth.checkpoints.drafts import check_draft, check_draft_tokenizer
from berth.inference.config import EngineConfig
from berth.inference.core.capacity import Capacity
from berth.inference.core.scheduler_request import SchedulerRequest
from berth.inference.core.sequence import Sequence as CachedSequence
from berth.inference.core.speculation.draft_cache import DraftCache
from berth.inference.core.speculation.proposer import Draft, DraftToken, Proposer
from berth.inference.executor_interface import Executor, SamplingMetadata
from berth.inference.executors.factory import load_executor
from berth.protocol import engine_limits
from berth.protocol.engine_limits import DRAFT_KV_TOKENS, DRAFT_MAX_NUM_SEQS, DRAFT_STATE_SLOTS


class DraftModelProposer(Proposer):
    """The `Proposer` that samples from a second model, with the target's own random numbers."""

    def __init__(
        self,
        executor: Executor,
        vocab_size: int,
        target_vocab_size: int,
        max_model_len: int = engine_limits.DRAFT_MAX_MODEL_LEN,
    ) -> None:
        self._executor = executor
        self._vocab_size, self._target_vocab_size = vocab_size, target_vocab_size
        capacity = Capacity(
            dict.fromkeys(executor.kv_cache_specs, engine_limits.count_blocks(DRAFT_KV_TOKENS)),
            max_num_seqs=DRAFT_MAX_NUM_SEQS,
            num_state_slots=DRAFT_STATE_SLOTS if executor.has_recurrent_state else None,
        )
        self._max_num_batched_tokens = capacity.max_num_batched_tokens
        self.cache = DraftCache(capacity, max_model_len, vocab_size)

    @classmethod
    def from_config(cls, config: EngineConfig) -> Self:
        """Load the draft model of a target's config. Raises `InputError` if they do not match."""
        draft_config, target = config.make_draft_config(), config.checkpoint
        draft = draft_config.checkpoint
        check_draft(target, draft)
        check_draft_tokenizer(target, draft)
        vocab_sizes = draft.shape.vocab_size, target.shape.vocab_size
        return cls(load_executor(draft_config), *vocab_sizes, draft_config.max_model_len)

    def count_backlog(self, request: SchedulerRequest) -> int | None:
        return self.cache.count_backlog(request)

    def propose(self, drafts: Sequence[Draft]) -> list[DraftToken | None]:
        tokens = {}
        for sequences in self._split_into_batches(self.cache.prepare([*drafts])):
            rows = list(enumerate(self._adapt(draft.metadata) for draft in sequences))
            outputs = self._executor.execute_model(self.cache.build_batch(sequences), rows)
            for (draft, sequence), output in zip(sequences.items(), outputs, strict=True):
                self.cache.commit(sequence)
                if output.token_ids and output.token_ids[0] < self._target_vocab_size:
                    tokens[draft] = DraftToken(output.token_ids[0], math.exp(output.logprobs[0]))
        return [tokens.get(draft) for draft in drafts]

    def remove_request(self, request_id: int) -> None:
        self.cache.remove_request(request_id)

    def _split_into_batches(
        self, sequences: dict[Draft, CachedSequence]
    ) -> Iterator[dict[Draft, CachedSequence]]:
        batch: dict[Draft, CachedSequence] = {}
        num_tokens = 0
        for draft, sequence in sequences.items():
            if num_tokens + sequence.num_uncomputed > self._max_num_batched_tokens:
                yield batch
                batch, num_tokens = {}, 0
            batch[draft] = sequence
            num_tokens += sequence.num_uncomputed
        if batch:
            yield batch

    def _adapt(self, metadata: SamplingMetadata) -> SamplingMetadata:
        """Keep what decides the token, and leave out the ids that only the target model has."""
        filters, size = metadata.filters, self._vocab_size
        if filters and size < self._target_vocab_size:
            bias = dict(zip(filters.bias_token_ids, filters.bias_values, strict=True))
            filters = replace(
                filters,
                bias_token_ids=[i for i in bias if i < size],
                bias_values=[value for i, value in bias.items() if i < size],
                banned_token_ids=[i for i in filters.banned_token_ids if i < size],
                prompt_token_ids=[i for i in filters.prompt_token_ids if i < size],
                output_token_ids=[i for i in filters.output_token_ids if i < size],
            )
        return SamplingMetadata(random_sample=metadata.random_sample, filters=filters)
