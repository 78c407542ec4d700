"""The one owner of all that a model keeps between steps, across the pools of its kinds of layer."""

from collections.abc import Iterable

from berth.inference.core.attention_caches import (
    CrossAttentionCache,
    PagedCache,
    SlidingWindowCache,
)
from berth.inference.core.cache import Cache, SequenceCache
from berth.inference.core.capacity import Capacity
from berth.inference.core.resume_plan import ResumePlan, Role
from berth.inference.core.resume_points import ResumePoints
from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.core.sequence import Chunk, Sequence
from berth.inference.core.state_cache import StateCache
from berth.inference.executor_interface import ForwardBatch, KVCacheMetadata, KVCacheSpec
from berth.protocol.engine_limits import BLOCK_SIZE


class KVCacheManager:
    """Keeps each sequence at the same position in every cache.

    In each step, the scheduler calls `begin_step`, then `allocate` for each request before the
    forward pass, and `commit` for each sequence after it. Unlike vLLM's `allocate_slots`,
    `allocate` also writes the batch's slot mappings, block tables and state runs.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.paged = {
            spec: SlidingWindowCache(spec, size, capacity.max_num_batched_tokens)
            if spec.sliding_window
            else PagedCache(spec, size)
            for spec, size in capacity.num_blocks.items()
        }
        self._full = full = self.paged.get(KVCacheSpec())
        self.resume_points = ResumePoints(full.pool if full else None)
        self.states: StateCache | None = None
        self._sequence_caches: list[SequenceCache] = [*self.paged.values()]
        if capacity.num_state_slots is not None:
            self.states = StateCache(capacity.num_state_slots, self.resume_points)
            self._sequence_caches.append(self.states)
        # These caches can resume a prefix only where a resume point has kept their blocks.
        self._pinned_caches = [cache for cache in self._sequence_caches if cache is not full]
        for cache in self._pinned_caches:
            cache.pool.request_unpin = self.resume_points.evict
        self.cross_attention = CrossAttentionCache(capacity.num_cross_attn_blocks)
        self.caches: list[Cache] = [*self._sequence_caches, self.cross_attention]

    @property
    def num_free_blocks(self) -> int:
        """The fewest that any self-attention pool has."""
        return min((cache.pool.num_free_blocks for cache in self.paged.values()), default=0)

    def create_sequence(self, token_ids: Iterable[int], cache_salt: bytes | None) -> Sequence:
        return Sequence(list(token_ids), cache_salt, {spec: [] for spec in self.paged})

    def add_request(self, request: SchedulerRequest) -> None:
        """Give a new request the sequence for its prompt."""
        sequence = self.create_sequence(request.prompt_token_ids, request.cache_salt)
        if self._pinned_caches and request.cache_salt is not None:
            prompt_len, has_one_output = len(sequence.token_ids), request.num_seqs == 1
            sequence.resume_plan = ResumePlan(prompt_len, request.continues_turn, has_one_output)
        request.sequences = [sequence]

    def count_reserved_blocks(self, requests: list[SchedulerRequest]) -> list[int]:
        """Count the blocks to set aside for the requests, in each of `caches`."""
        return [sum(map(cache.count_reserved_blocks, requests)) for cache in self.caches]

    def can_reserve(self, counts: list[int]) -> bool:
        return all(n <= c.num_reservable_blocks for n, c in zip(counts, self.caches, strict=True))

    def admit(self, request: SchedulerRequest) -> None:
        """Take the blocks that a request needs before its first step."""
        self.cross_attention.admit(request)

    def release(self, request: SchedulerRequest) -> None:
        """Free all that a request holds. Its sequences keep their tokens, and can be recomputed."""
        for sequence in request.sequences:
            self.free(sequence)
        self.cross_attention.free(request)

    def remove_request(self, request: SchedulerRequest) -> None:
        """Leave a resume point at the end of a request's output, and free all that it holds."""
        for sequence in request.sequences:
            if plan := sequence.resume_plan:
                end = sequence.num_computed
                self._add_points(sequence, plan.list_points(plan.prompt_len, end))
        self.release(request)
        self.resume_points.end_request()

    def fork(self, parent: Sequence) -> Sequence:
        """Return a copy of `parent` that shares all of its blocks and its state."""
        child = self.create_sequence(parent.token_ids, parent.cache_salt)
        child.block_hashes = parent.block_hashes.copy()
        self.share(child, parent)
        return child

    def share(self, sequence: Sequence, source: Sequence) -> None:
        """Give `sequence` what `source` holds, whose computed tokens must be a prefix of it."""
        for cache in self._sequence_caches:
            cache.share(sequence, source)
        sequence.num_computed = source.num_computed

    def free(self, sequence: Sequence) -> None:
        for cache in self._sequence_caches:
            cache.free(sequence)
        sequence.num_computed = 0

    def reuse_prefix(self, sequence: Sequence, max_tokens: int) -> int:
        """Skip the longest cached prefix of at most `max_tokens`, and return the tokens skipped."""
        if sequence.cache_salt is None:
            return 0
        start = sequence.num_computed
        hit, branch = self._find_prefix(sequence, max_tokens)
        if hit > start:
            for cache in self._sequence_caches:
                cache.load(sequence, hit)
            sequence.num_computed = hit
        if (plan := sequence.resume_plan) and (plan.roles is None or branch > start):
            self._update_plan(sequence, plan, branch)
        return sequence.num_computed - start

    def begin_step(self, running: list[SchedulerRequest]) -> ForwardBatch:
        """Return an empty batch for some of these requests."""
        if self.states:
            self.states.begin_step(running)
        return ForwardBatch({spec: KVCacheMetadata() for spec in self.paged})

    def reserve_for_drafts(self) -> bool:
        """Return whether one more request's draft tokens can be rolled back in this step."""
        return not self.states or self.states.reserve_draft_slot()

    def must_wait(self, chunks: list[Chunk]) -> bool:
        """Return whether the chunks need a slot that is free only after this step."""
        return self.states is not None and not self.states.can_allocate(chunks)

    def can_allocate(self, chunks: list[Chunk]) -> bool:
        """Return whether the chunks fit without a preemption."""
        return all(cache.can_allocate(chunks) for cache in self.paged.values())

    def allocate(self, scheduled: ScheduledRequest, batch: ForwardBatch) -> None:
        """Take the blocks for a request's chunks, before their tokens are added to the batch."""
        for cache in self.caches:
            cache.allocate(scheduled, batch)

    def commit(self, sequence: Sequence, num_valid: int) -> None:
        """Record that a step has computed the first `num_valid` tokens, and roll back any others.

        A recurrent state cannot be rolled back to every token, so `num_computed` may end up lower.
        """
        start = sequence.num_computed
        end = self.states.find_last_state(sequence, num_valid) if self.states else num_valid
        for cache in self._sequence_caches:
            cache.commit(sequence, end)
        sequence.num_computed = end
        if (plan := sequence.resume_plan) and end // BLOCK_SIZE > start // BLOCK_SIZE:
            # A running sequence holds its own window, but a state must be kept as it is passed.
            last = end if self.states else min(end, plan.prompt_len)
            self._add_points(sequence, plan.list_points(start, last))

    def _find_prefix(self, sequence: Sequence, max_tokens: int) -> tuple[int, int]:
        """Return the last position at which all caches can resume, and that for full attention.

        Each is `num_computed` if there is none beyond it.
        """
        hit = branch = sequence.num_computed
        # A miss is harmless if the block comes before the first that its cache needs.
        first_after_miss = dict.fromkeys(self._pinned_caches, 0)
        for index in range(hit // BLOCK_SIZE, max_tokens // BLOCK_SIZE):
            block_hash, end = sequence.hash_block(index), (index + 1) * BLOCK_SIZE
            if self._full:
                if self._full.pool.get_cached_block(block_hash) is None:
                    break
                branch = end
            can_resume = True
            for cache in self._pinned_caches:
                if cache.pool.get_cached_block(block_hash) is None:
                    first_after_miss[cache] = index + 1
                can_resume &= first_after_miss[cache] <= cache.find_first_block(end)
            if can_resume:
                hit = end
        return hit, max(hit, branch)

    def _update_plan(self, sequence: Sequence, plan: ResumePlan, branch: int) -> None:
        """Renew the point that a sequence has resumed from, and choose those that it will leave."""
        position = sequence.num_computed
        last = self.resume_points.find_last(sequence, position)
        if last and position <= plan.prompt_len:
            self.resume_points.resume_from(last)
        plan.update(position, last.position if last else 0, branch)
        if position % BLOCK_SIZE == 0:
            self._add_points(
                sequence, plan.list_points(position - 1, min(position, plan.prompt_len))
            )

    def _add_points(self, sequence: Sequence, roles: dict[int, Role]) -> None:
        """Keep a resume point at each of the positions for which every cache has the blocks."""
        for position, role in sorted(roles.items()):
            blocks = {}
            for cache in self._pinned_caches:
                if (cached := cache.find_cached_blocks(sequence, position)) is None:
                    break
                blocks[cache.pool] = cached
            else:
                self.resume_points.add(sequence, position, role, blocks)
