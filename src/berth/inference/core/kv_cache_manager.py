"""Sequences as block tables: growth, copy-on-write forks, prefix reuse and sliding windows."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from berth.inference.core.block_pool import BlockPool
from berth.inference.executor_interface import (
    BLOCK_SIZE,
    NO_BLOCK,
    KVCacheMetadata,
    KVCacheSpec,
    count_blocks,
)


@dataclass(eq=False, slots=True)
class Sequence:
    """`tokens[:computed]` are in the cache; between steps each table covers exactly those."""

    tokens: list[int]
    # Whatever else conditions the tokens, so that unlike prefixes never match. None for a sequence
    # whose blocks no other could use, and so are not kept.
    salt: bytes | None
    tables: dict[KVCacheSpec, list[int]]
    computed: int = 0
    keys: list[bytes] = field(default_factory=list)  # of the first full blocks, filled on demand

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def key(self, block: int) -> bytes:
        """A digest of the salt and all tokens to the block's end, too long to collide."""
        for index in range(len(self.keys), block + 1):
            previous = self.keys[-1] if index else hashlib.sha256(self.salt or b"").digest()
            tokens = array("i", self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])
            self.keys.append(hashlib.sha256(previous + tokens.tobytes()).digest())
        return self.keys[block]


def _first_needed(kind: KVCacheSpec, position: int) -> int:
    """The first block that the token at `position` attends to."""
    return max(0, position - kind.sliding_window + 1) // BLOCK_SIZE if kind.sliding_window else 0


def _release(pool: BlockPool, blocks: list[int]) -> None:
    # Last first, so that eviction takes a prefix's end before the start that it depends on.
    for block in reversed(blocks):
        if block != NO_BLOCK:
            pool.release(block)


class KVCacheManager:
    def __init__(self, blocks: Mapping[KVCacheSpec, int]) -> None:
        self.pools = {kind: BlockPool(size) for kind, size in blocks.items()}

    @property
    def size(self) -> int:
        return min(pool.size for pool in self.pools.values())

    @property
    def num_free_blocks(self) -> int:
        return min(pool.available for pool in self.pools.values())

    def new_sequence(self, tokens: Iterable[int], salt: bytes | None) -> Sequence:
        return Sequence(list(tokens), salt, {kind: [] for kind in self.pools})

    def fork(self, parent: Sequence) -> Sequence:
        child = self.new_sequence(parent.tokens, parent.salt)
        child.keys = parent.keys.copy()
        self.share(child, parent)
        return child

    def share(self, sequence: Sequence, donor: Sequence) -> None:
        """Gives `sequence` the blocks of a donor whose computed tokens it begins with."""
        tables = {kind: table.copy() for kind, table in donor.tables.items()}
        self._replace(sequence, tables, donor.computed)

    def release(self, sequence: Sequence) -> None:
        self._replace(sequence, {kind: [] for kind in self.pools}, 0)

    def reuse_prefix(self, sequence: Sequence, limit: int) -> int:
        """Moves `computed` over cached blocks, to at most `limit`. Returns the tokens skipped."""
        if sequence.salt is None:
            return 0
        own, count = sequence.computed // BLOCK_SIZE, limit // BLOCK_SIZE
        best = own
        # Per pool, the block after its latest miss. A sliding pool may miss what no one will see.
        found_from = dict.fromkeys(self.pools, 0)
        for block in range(own, count):
            for kind, pool in self.pools.items():
                if pool.find(sequence.key(block)) is None:
                    found_from[kind] = block + 1
            end = (block + 1) * BLOCK_SIZE
            if all(start <= _first_needed(kind, end) for kind, start in found_from.items()):
                best = block + 1
            elif any(start > _first_needed(kind, limit) for kind, start in found_from.items()):
                break
        if best == own:
            return 0
        computed = best * BLOCK_SIZE
        skipped = computed - sequence.computed
        tables = {}
        for kind, pool in self.pools.items():
            first = _first_needed(kind, computed)
            blocks = [pool.find(sequence.key(block)) for block in range(first, best)]
            tables[kind] = [NO_BLOCK] * first + [block for block in blocks if block is not None]
        self._replace(sequence, tables, computed)
        return skipped

    def can_grow(self, growth: list[tuple[Sequence, int]]) -> bool:
        """Whether all of these sequences can take that many more tokens."""
        appended = sum(
            count_blocks(s.computed + rows) - count_blocks(s.computed) for s, rows in growth
        )
        for kind, pool in self.pools.items():
            writers = Counter(s.tables[kind][-1] for s, _ in growth if s.computed % BLOCK_SIZE)
            copied = sum(min(count, pool.references(block) - 1) for block, count in writers.items())
            if appended + copied > pool.available:
                return False
        return True

    def grow(
        self, sequence: Sequence, rows: int, step_tables: Mapping[KVCacheSpec, KVCacheMetadata]
    ) -> None:
        """Finds slots for the next `rows` tokens, and lists them in the step's tables."""
        start, end = sequence.computed, sequence.computed + rows
        for kind, pool in self.pools.items():
            table, listed = sequence.tables[kind], step_tables[kind]
            if start % BLOCK_SIZE and pool.references(shared := table[-1]) > 1:
                table[-1] = pool.allocate()
                pool.release(shared)
                listed.blocks_to_copy += shared, table[-1]
            table += [pool.allocate() for _ in range(count_blocks(end) - len(table))]
            listed.slot_mapping += [
                table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
                for position in range(start, end)
            ]
            listed.table_starts += [len(listed.block_tables)] * rows
            listed.block_tables += table

    def commit(self, sequence: Sequence, computed: int) -> None:
        """After a step, keeps `tokens[:computed]` and takes back any slots beyond them."""
        filled = range(sequence.computed // BLOCK_SIZE, computed // BLOCK_SIZE)
        for kind, pool in self.pools.items():
            table = sequence.tables[kind]
            while len(table) > count_blocks(computed):
                pool.release(table.pop())
            for block in filled if sequence.salt is not None else ():
                table[block] = pool.publish(table[block], sequence.key(block))
            for block in range(
                _first_needed(kind, sequence.computed), _first_needed(kind, computed)
            ):
                pool.release(table[block])
                table[block] = NO_BLOCK
        sequence.computed = computed

    def _replace(
        self, sequence: Sequence, tables: dict[KVCacheSpec, list[int]], computed: int
    ) -> None:
        for kind, pool in self.pools.items():
            for block in tables[kind]:
                if block != NO_BLOCK:
                    pool.retain(block)
            _release(pool, sequence.tables[kind])
        sequence.tables, sequence.computed = tables, computed
