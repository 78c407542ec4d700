"""The KV cache of a draft model, which follows the end of each request's sequence."""

from dataclasses import dataclass

from berth.inference.core.capacity import Capacity
from berth.inference.core.kv_cache_manager import KVCacheManager
from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.core.sequence import Sequence
from berth.inference.core.speculation.proposer import MAX_DRAFT_LEN, Draft
from berth.inference.executor_interface import ForwardBatch
from berth.protocol.engine_limits import BLOCK_SIZE, DRAFT_MAX_MODEL_LEN

# Attention relies on a sequence's first tokens, so a shortened context keeps them.
_NUM_LEADING_TOKENS = BLOCK_SIZE


@dataclass(slots=True)
class _Context:
    """What the draft model has read of one request.

    Attributes:
        verified: The request's tokens, less `num_skipped` of them after the leading ones.
        guessed: A fork of `verified` that continues with the latest draft. Dropping a fork undoes
            a rejected draft in any kind of cache, including a recurrent state.
    """

    verified: Sequence
    num_skipped: int
    guessed: Sequence | None = None


class DraftCache:
    """Builds a draft model's batches. Its pools are separate from the target model's.

    A draft only has to be a good guess, so the model reads at most one batch of the tokens that it
    has missed, and skips older ones. That bounds the cost of a long prompt. Each context has an
    equal share of the pools, and starts again from its last tokens when it outgrows the share.
    """

    def __init__(self, capacity: Capacity, max_model_len: int, vocab_size: int) -> None:
        self.kv_cache, self._capacity = KVCacheManager(capacity), capacity
        self._max_model_len, self._vocab_size = min(max_model_len, DRAFT_MAX_MODEL_LEN), vocab_size
        self._contexts: dict[int, _Context] = {}

    def count_backlog(self, request: SchedulerRequest) -> int | None:
        """Count the most tokens that starting a draft computes. None means there is no room."""
        backlog = length = len(request.sequences[0].token_ids)
        if context := self._contexts.get(request.id):
            if length - context.num_skipped <= self._limit_length():
                backlog -= context.num_skipped + context.verified.num_computed
        elif len(self._contexts) == self._capacity.max_num_seqs:
            return None
        return min(backlog, self._limit_backlog())

    def prepare(self, drafts: list[Draft]) -> dict[Draft, Sequence]:
        """Return a sequence with each draft's tokens, for as many drafts as there is room for."""
        sequences = {}
        for draft in drafts:
            request_id = draft.request.id
            if request_id not in self._contexts:
                if len(self._contexts) == self._capacity.max_num_seqs:
                    continue
                self._contexts[request_id] = _Context(self.kv_cache.create_sequence((), None), 0)
            sequences[draft] = self._contexts[request_id].verified
        limit = self._limit_length()
        for context in self._contexts.values():
            if len(context.verified.token_ids) > limit:  # A new context has lowered the share.
                self._clear(context)
        for draft in sequences:
            context = self._contexts[draft.request.id]
            if not draft.token_ids:
                sequences[draft] = self._catch_up(context, draft.request)
                continue
            sequences[draft] = context.guessed = context.guessed or self.kv_cache.fork(
                context.verified
            )
            context.guessed.token_ids.append(draft.token_ids[-1])
        return sequences

    def build_batch(self, sequences: dict[Draft, Sequence]) -> ForwardBatch:
        """Allocate the uncomputed tokens of the sequences, with a row of logits for each one."""
        batch = self.kv_cache.begin_step([])
        for draft, seq in sequences.items():
            start, num_tokens = seq.num_computed, seq.num_uncomputed
            self.kv_cache.allocate(
                ScheduledRequest(draft.request, [(seq, num_tokens)], True), batch
            )
            batch.request_start_per_token += [len(batch.input_ids)] * num_tokens
            # The target's embedding table may have more padding than the draft's.
            batch.input_ids += (i if i < self._vocab_size else 0 for i in seq.token_ids[start:])
            batch.positions += range(start, start + num_tokens)
            batch.logits_indices.append(len(batch.input_ids) - 1)
        return batch

    def commit(self, sequence: Sequence) -> None:
        self.kv_cache.commit(sequence, len(sequence.token_ids))

    def remove_request(self, request_id: int) -> None:
        if context := self._contexts.pop(request_id, None):
            self._clear(context)

    def _limit_length(self) -> int:
        """Return the most verified tokens in a context, which leaves room for a draft's fork."""
        num_blocks = min(self._capacity.num_blocks.values(), default=self._max_model_len)
        share = (num_blocks // max(1, len(self._contexts)) - 2) * BLOCK_SIZE
        return min(share, self._max_model_len - MAX_DRAFT_LEN)

    def _limit_backlog(self) -> int:
        # Half of the limit stays free, so that a context does not start again at once.
        return min(self._capacity.max_num_batched_tokens, self._limit_length() // 2)

    def _catch_up(self, context: _Context, request: SchedulerRequest) -> Sequence:
        """Give a context the tokens that its request has gained."""
        kv_cache, token_ids = self.kv_cache, request.sequences[0].token_ids
        max_len, max_backlog = self._limit_length(), self._limit_backlog()
        if guessed := context.guessed:
            start, end = len(context.verified.token_ids), len(guessed.token_ids)
            actual = token_ids[start + context.num_skipped : end + context.num_skipped + 1]
            if len(actual) > end - start and actual[:-1] == guessed.token_ids[start:]:
                context.verified, guessed = guessed, context.verified
            kv_cache.free(guessed)
            context.guessed = None
        if not context.verified.token_ids and len(token_ids) <= max_len:
            context.verified = kv_cache.create_sequence(token_ids, request.cache_salt)
            kv_cache.reuse_prefix(context.verified, len(token_ids) - 1)
        seq = context.verified
        seq.token_ids += token_ids[len(seq.token_ids) + context.num_skipped :]
        # Nothing is uncomputed if the request has sat out a step since its last draft.
        if len(seq.token_ids) > max_len or not 0 < seq.num_uncomputed <= max_backlog:
            self._clear(context)
            context.num_skipped = max(0, len(token_ids) - max_backlog)
            num_leading = min(_NUM_LEADING_TOKENS, max_backlog // 2)
            kept = token_ids[:num_leading] + token_ids[num_leading + context.num_skipped :]
            context.verified = kv_cache.create_sequence(kept, request.cache_salt)
            kv_cache.reuse_prefix(context.verified, len(kept) - 1)
        return context.verified

    def _clear(self, context: _Context) -> None:
        for sequence in filter(None, (context.verified, context.guessed)):
            self.kv_cache.free(sequence)
        context.verified = self.kv_cache.create_sequence((), None)
        context.num_skipped, context.guessed = 0, None
