"""A pool of reference-counted KV cache blocks, with the prefix cache's index."""

from collections import OrderedDict


class BlockPool:
    """Allocates block ids, and finds full blocks by the hash of their tokens.

    A block is in one of three states: in use (it has references), evictable (it has none, but
    can still be found by its hash), or empty. The last two both count as free.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts = [0] * num_blocks
        # This is a stack, so that memory that has been touched is reused before untouched memory.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty) + len(self._evictable)

    def get_cached_block(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def allocate(self) -> int:
        """Take an empty block, or else evict the least recently used cached block."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_hash[self._hash_by_block.pop(block)]
        self.ref_counts[block] = 1
        return block

    def retain(self, block: int) -> None:
        """Add a reference to a block that is in use or evictable."""
        if not self.ref_counts[block]:
            del self._evictable[block]
        self.ref_counts[block] += 1

    def release(self, block: int) -> None:
        """Drop a reference. Without references, a cached block stays findable until evicted."""
        assert self.ref_counts[block] > 0, f"Block {block} was released twice."
        self.ref_counts[block] -= 1
        if self.ref_counts[block]:
            return
        if block in self._hash_by_block:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def cache_full_block(self, block: int, block_hash: bytes) -> int:
        """Add a full block to the prefix cache, and return the block that the caller now holds.

        If a block with this hash is already cached, the caller's reference moves to that block.
        Each hash therefore has exactly one block.
        """
        cached = self._block_by_hash.setdefault(block_hash, block)
        if cached == block:
            self._hash_by_block[block] = block_hash
        else:
            self.retain(cached)
            self.release(block)
        return cached
