"""The paged caches of keys and values: for self-attention, and for cross-attention."""

from collections import Counter

from berth.inference.core.cache import Cache, SequenceCache
from berth.inference.core.resume_plan import round_down_to_block
from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.core.sequence import Chunk, Sequence
from berth.inference.executor_interface import NO_BLOCK, ForwardBatch, KVCacheSpec
from berth.protocol.engine_limits import BLOCK_SIZE, count_blocks, count_window_blocks


class PagedCache(SequenceCache):
    """The block tables of full attention, with copy-on-write forks.

    It serves latent attention too, whose blocks differ only in how the executor lays them out.
    """

    def __init__(self, spec: KVCacheSpec, num_blocks: int) -> None:
        super().__init__(num_blocks)
        self.spec = spec

    def count_reserved_blocks(self, request: SchedulerRequest) -> int:
        """Count the new blocks for a request's existing tokens, plus one for each sequence."""
        seqs = request.sequences
        if request.shared_prefix_len is None:
            num_held = sum(count_blocks(seq.num_computed) for seq in seqs)
        else:
            num_shared = request.shared_prefix_len // BLOCK_SIZE
            num_held = count_blocks(seqs[0].num_computed) + num_shared * (len(seqs) - 1)
        return sum(count_blocks(len(seq.token_ids)) for seq in seqs) - num_held + request.num_seqs

    def can_allocate(self, chunks: list[Chunk]) -> bool:
        """Return whether all the chunks fit together, counting copy-on-write copies."""
        num_new_blocks = sum(
            count_blocks(seq.num_computed + num_tokens) - count_blocks(seq.num_computed)
            for seq, num_tokens in chunks
        )
        if num_new_blocks + len(chunks) <= self.pool.num_free_blocks:
            return True
        writers = Counter(
            seq.block_tables[self.spec][-1] for seq, _ in chunks if seq.num_computed % BLOCK_SIZE
        )
        # Each writer copies a shared block, except that its last holder writes in place.
        num_copies = sum(min(n, self.pool.ref_counts[block] - 1) for block, n in writers.items())
        return num_new_blocks + num_copies <= self.pool.num_free_blocks

    def allocate(self, scheduled: ScheduledRequest, batch: ForwardBatch) -> None:
        pool, metadata = self.pool, batch.kv_metadata[self.spec]
        for sequence, num_tokens in scheduled.chunks:
            start, end = sequence.num_computed, sequence.num_computed + num_tokens
            table = sequence.block_tables[self.spec]
            if start % BLOCK_SIZE and pool.ref_counts[shared_block := table[-1]] > 1:
                table[-1] = pool.allocate()
                pool.release(shared_block)
                metadata.blocks_to_copy += shared_block, table[-1]
            while len(table) * BLOCK_SIZE < end:
                table.append(pool.allocate())
            metadata.slot_mapping += [
                table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
                for position in range(start, end)
            ]
            metadata.table_starts += [len(metadata.block_tables)] * num_tokens
            metadata.block_tables += table

    def find_first_block(self, position: int) -> int:
        return 0

    def load(self, sequence: Sequence, position: int) -> None:
        blocks = self.find_cached_blocks(sequence, position)
        assert blocks is not None
        self._replace_table(sequence, [NO_BLOCK] * self.find_first_block(position) + blocks)

    def share(self, sequence: Sequence, source: Sequence) -> None:
        self._replace_table(sequence, source.block_tables[self.spec].copy())

    def commit(self, sequence: Sequence, num_computed: int) -> None:
        """Free the blocks of rejected drafts, and add newly filled blocks to the prefix cache."""
        pool, table = self.pool, sequence.block_tables[self.spec]
        while (len(table) - 1) * BLOCK_SIZE >= num_computed:
            pool.release(table.pop())
        if sequence.cache_salt is not None:
            for index in range(sequence.num_computed // BLOCK_SIZE, num_computed // BLOCK_SIZE):
                table[index] = pool.cache_full_block(table[index], sequence.hash_block(index))

    def free(self, sequence: Sequence) -> None:
        self._replace_table(sequence, [])

    def _replace_table(self, sequence: Sequence, table: list[int]) -> None:
        for block in table:
            if block != NO_BLOCK:
                self.pool.retain(block)
        # Release in reverse, so that a prefix's end is evicted before the start it depends on.
        for block in reversed(sequence.block_tables[self.spec]):
            if block != NO_BLOCK:
                self.pool.release(block)
        sequence.block_tables[self.spec] = table


class SlidingWindowCache(PagedCache):
    """A paged cache that frees each block once the window has passed it."""

    def __init__(self, spec: KVCacheSpec, num_blocks: int, max_num_batched_tokens: int) -> None:
        super().__init__(spec, num_blocks)
        assert spec.sliding_window
        self._window, self._max_num_batched_tokens = spec.sliding_window, max_num_batched_tokens

    def count_reserved_blocks(self, request: SchedulerRequest) -> int:
        """Count no more than brings each sequence to a whole window, with one step's tokens."""
        seqs = request.sequences
        num_tokens = min(sum(seq.num_uncomputed for seq in seqs), self._max_num_batched_tokens)
        max_len = max(len(seq.token_ids) for seq in seqs) + BLOCK_SIZE
        peak = count_window_blocks(self._window, max_len, num_tokens, request.num_seqs)
        num_held = sum(
            count_blocks(seq.num_computed) - self.find_first_block(seq.num_computed) for seq in seqs
        )
        return min(super().count_reserved_blocks(request), peak - num_held)

    def find_first_block(self, position: int) -> int:
        # The window is counted from the last block's start, where a later prompt could resume.
        return max(0, round_down_to_block(position) - self._window + 1) // BLOCK_SIZE

    def commit(self, sequence: Sequence, num_computed: int) -> None:
        super().commit(sequence, num_computed)
        if num_computed // BLOCK_SIZE > sequence.num_computed // BLOCK_SIZE:
            table = sequence.block_tables[self.spec]
            first = self.find_first_block(sequence.num_computed)
            for index in range(first, self.find_first_block(num_computed)):
                self.pool.release(table[index])
                table[index] = NO_BLOCK


class CrossAttentionCache(Cache):
    """The keys and values of encoder outputs. Each belongs to a request, not to a sequence."""

    def count_reserved_blocks(self, request: SchedulerRequest) -> int:
        return request.num_cross_attn_blocks - len(request.cross_attn_blocks)

    def admit(self, request: SchedulerRequest) -> None:
        num_blocks = request.num_cross_attn_blocks
        request.cross_attn_blocks = [self.pool.allocate() for _ in range(num_blocks)]

    def allocate(self, scheduled: ScheduledRequest, batch: ForwardBatch) -> None:
        metadata = batch.cross_kv_metadata
        metadata.table_starts += [len(metadata.block_tables)] * scheduled.num_tokens
        metadata.block_tables += scheduled.request.cross_attn_blocks

    def free(self, request: SchedulerRequest) -> None:
        while request.cross_attn_blocks:
            self.pool.release(request.cross_attn_blocks.pop())
