"""The paged KV cache: block tables, copy-on-write forks, prefix caching and sliding windows."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from berth.inference.core.block_pool import BlockPool
from berth.inference.executor_interface import (
    NO_BLOCK,
    NO_STATE,
    KVCacheMetadata,
    KVCacheSpec,
    StateRun,
)
from berth.protocol.engine_limits import BLOCK_SIZE, count_blocks

BlockTables = dict[KVCacheSpec, list[int]]  # One sequence's block table in each pool.


@dataclass(eq=False, slots=True)
class Sequence:
    """One list of tokens and its block tables. Each beam or sample of a request is a sequence.

    Attributes:
        cache_salt: It seeds the block hashes, so that equal tokens with different salts never
            match. None keeps the sequence out of the prefix cache.
        num_computed: `token_ids[:num_computed]` are in the KV cache. Between steps, each block
            table covers exactly those tokens.
        block_hashes: The hashes of the leading full blocks, computed on demand.
    """

    token_ids: list[int]
    cache_salt: bytes | None
    block_tables: BlockTables
    num_computed: int = 0
    block_hashes: list[bytes] = field(default_factory=list)
    state_slot: int = NO_STATE

    @property
    def num_uncomputed(self) -> int:
        return len(self.token_ids) - self.num_computed

    def hash_block(self, index: int) -> bytes:
        """Hash the salt and all tokens up to the block's end. SHA-256 rules out collisions."""
        hashes = self.block_hashes
        for i in range(len(hashes), index + 1):
            previous = hashes[-1] if i else hashlib.sha256(self.cache_salt or b"").digest()
            token_ids = array("i", self.token_ids[i * BLOCK_SIZE : (i + 1) * BLOCK_SIZE])
            hashes.append(hashlib.sha256(previous + token_ids.tobytes()).digest())
        return hashes[index]


Chunk = tuple[Sequence, int]  # A sequence, and how many of its tokens one step computes.


def _find_window_start(spec: KVCacheSpec, position: int) -> int:
    """Return the index of the first block that the token at `position` attends to."""
    return max(0, position - spec.sliding_window + 1) // BLOCK_SIZE if spec.sliding_window else 0


class KVCacheManager:
    """Assigns blocks to sequences, from one `BlockPool` for each kind of attention layer.

    In each step, the scheduler calls `allocate_slots` before the forward pass and `commit` after.
    Unlike vLLM's, `allocate_slots` also writes the batch's slot mapping and block tables.
    """

    def __init__(self, num_blocks: Mapping[KVCacheSpec, int], num_state_slots: int = 0) -> None:
        self.states = BlockPool(num_state_slots) if num_state_slots else None
        self.pools = {spec: BlockPool(size) for spec, size in num_blocks.items()}
        self.num_blocks = min(num_blocks.values())

    @property
    def num_free_blocks(self) -> int:
        return min(pool.num_free_blocks for pool in self.pools.values())

    def create_sequence(self, token_ids: Iterable[int], cache_salt: bytes | None) -> Sequence:
        return Sequence(list(token_ids), cache_salt, {spec: [] for spec in self.pools})

    def fork(self, parent: Sequence) -> Sequence:
        """Return a copy of `parent` that shares all of its blocks."""
        child = self.create_sequence(parent.token_ids, parent.cache_salt)
        child.block_hashes = parent.block_hashes.copy()
        self.share_blocks(child, parent)
        return child

    def share_blocks(self, sequence: Sequence, source: Sequence) -> None:
        """Give `sequence` the blocks of `source`, whose computed tokens must be a prefix of it."""
        tables = {spec: table.copy() for spec, table in source.block_tables.items()}
        self._replace_tables(sequence, tables, source.num_computed)
        self._replace_state(sequence, source.state_slot)

    def free(self, sequence: Sequence) -> None:
        """Release a sequence's blocks. It keeps its tokens, so it can be recomputed."""
        self._replace_tables(sequence, {spec: [] for spec in self.pools}, 0)
        self._replace_state(sequence, NO_STATE)

    def _replace_state(self, sequence: Sequence, slot: int) -> None:
        if self.states and slot != NO_STATE:
            self.states.retain(slot)
        if self.states and sequence.state_slot != NO_STATE:
            self.states.release(sequence.state_slot)
        sequence.state_slot = slot

    def add_state_run(self, sequence: Sequence, first_token: int, num_tokens: int) -> StateRun:
        """Return the run for a sequence's next tokens. A slot's last holder writes in place."""
        assert self.states
        source = sequence.state_slot
        if source == NO_STATE or self.states.ref_counts[source] > 1:
            self._replace_state(sequence, NO_STATE)
            sequence.state_slot = self.states.allocate()
        return StateRun(first_token, num_tokens, source, sequence.state_slot)

    def reuse_prefix(self, sequence: Sequence, max_tokens: int) -> int:
        """Skip the longest cached prefix of at most `max_tokens`, and return the tokens skipped."""
        if sequence.cache_salt is None or self.states:
            return 0
        num_hits = num_own_blocks = sequence.num_computed // BLOCK_SIZE
        # A miss is harmless in a sliding window's pool if the block is outside the window of the
        # first token that will be computed.
        first_block_after_miss = dict.fromkeys(self.pools, 0)
        for index in range(num_own_blocks, max_tokens // BLOCK_SIZE):
            for spec, pool in self.pools.items():
                if pool.get_cached_block(sequence.hash_block(index)) is None:
                    first_block_after_miss[spec] = index + 1
            end, misses = (index + 1) * BLOCK_SIZE, first_block_after_miss.items()
            if all(start <= _find_window_start(spec, end) for spec, start in misses):
                num_hits = index + 1
            elif any(start > _find_window_start(spec, max_tokens) for spec, start in misses):
                break
        if num_hits == num_own_blocks:
            return 0
        num_computed = num_hits * BLOCK_SIZE
        num_skipped = num_computed - sequence.num_computed
        tables = {}
        for spec, pool in self.pools.items():
            first = _find_window_start(spec, num_computed)
            blocks = [pool.get_cached_block(sequence.hash_block(i)) for i in range(first, num_hits)]
            tables[spec] = [NO_BLOCK] * first + [block for block in blocks if block is not None]
        self._replace_tables(sequence, tables, num_computed)
        return num_skipped

    def can_allocate(self, chunks: list[Chunk]) -> bool:
        """Return whether all the chunks fit together, counting copy-on-write copies."""
        num_new_blocks = sum(
            count_blocks(seq.num_computed + num_tokens) - count_blocks(seq.num_computed)
            for seq, num_tokens in chunks
        )
        for spec, pool in self.pools.items():
            writers = Counter(
                seq.block_tables[spec][-1] for seq, _ in chunks if seq.num_computed % BLOCK_SIZE
            )
            # Each writer copies a shared block, except that its last holder writes in place.
            num_copies = sum(min(n, pool.ref_counts[block] - 1) for block, n in writers.items())
            if num_new_blocks + num_copies > pool.num_free_blocks:
                return False
        return True

    def allocate_slots(
        self, sequence: Sequence, num_tokens: int, metadata: Mapping[KVCacheSpec, KVCacheMetadata]
    ) -> None:
        """Allocate slots for a sequence's next tokens, and append them to a batch's metadata."""
        start, end = sequence.num_computed, sequence.num_computed + num_tokens
        for spec, pool in self.pools.items():
            table, pool_metadata = sequence.block_tables[spec], metadata[spec]
            if start % BLOCK_SIZE and pool.ref_counts[shared_block := table[-1]] > 1:
                table[-1] = pool.allocate()
                pool.release(shared_block)
                pool_metadata.blocks_to_copy += shared_block, table[-1]
            table += [pool.allocate() for _ in range(count_blocks(end) - len(table))]
            pool_metadata.slot_mapping += [
                table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
                for position in range(start, end)
            ]
            pool_metadata.table_starts += [len(pool_metadata.block_tables)] * num_tokens
            pool_metadata.block_tables += table

    def commit(self, sequence: Sequence, num_computed: int) -> None:
        """Record that the first `num_computed` tokens of a sequence are in the cache.

        This frees the blocks of rejected draft tokens, adds newly filled blocks to the prefix
        cache, and frees the blocks that have left a sliding window.
        """
        newly_filled = range(sequence.num_computed // BLOCK_SIZE, num_computed // BLOCK_SIZE)
        for spec, pool in self.pools.items():
            table = sequence.block_tables[spec]
            while len(table) > count_blocks(num_computed):
                pool.release(table.pop())
            if sequence.cache_salt is not None:
                for index in newly_filled:
                    table[index] = pool.cache_full_block(table[index], sequence.hash_block(index))
            old_start = _find_window_start(spec, sequence.num_computed)
            for index in range(old_start, _find_window_start(spec, num_computed)):
                pool.release(table[index])
                table[index] = NO_BLOCK
        sequence.num_computed = num_computed

    def _replace_tables(self, sequence: Sequence, tables: BlockTables, num_computed: int) -> None:
        for spec, pool in self.pools.items():
            for block in tables[spec]:
                if block != NO_BLOCK:
                    pool.retain(block)
            # Release in reverse, so that a prefix's end is evicted before the start it depends on.
            for block in reversed(sequence.block_tables[spec]):
                if block != NO_BLOCK:
                    pool.release(block)
        sequence.block_tables, sequence.num_computed = tables, num_computed
