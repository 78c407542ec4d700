"""A pool of reference-counted cache blocks, with the prefix cache's index."""

from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    """Allocates block ids, and finds full blocks by the hash of their tokens.

    A block holds the keys and values of BLOCK_SIZE tokens, or one recurrent state. It is in use
    while it has references. Otherwise it is free, and is allocated in this order:

    1. An empty block.
    2. An evictable block, which can still be found by its hash.
    3. A pinned block. The pool first calls `request_unpin` until some block has lost its last pin.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts = [0] * num_blocks
        self.pin_counts = [0] * num_blocks
        self.num_free_blocks = num_blocks
        self.request_unpin: Callable[[BlockPool], object] | None = None
        # This is a stack, so that memory that has been touched is reused before untouched memory.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_unpinned_free_blocks(self) -> int:
        return len(self._empty) + len(self._evictable)

    def get_cached_block(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def get_hash(self, block: int) -> bytes | None:
        return self._hash_by_block.get(block)

    def allocate(self) -> int:
        """Take a free block, of which there must be one."""
        while not self._empty:
            if self._evictable:
                self.uncache(next(iter(self._evictable)))
            else:
                assert self.num_free_blocks and self.request_unpin, "The pool has no free block."
                self.request_unpin(self)
        block = self._empty.pop()
        self.ref_counts[block] = 1
        self.num_free_blocks -= 1
        return block

    def retain(self, block: int) -> None:
        """Add a reference to a block that is in use or cached."""
        if not self.ref_counts[block]:
            self.num_free_blocks -= 1
            if not self.pin_counts[block]:
                del self._evictable[block]
        self.ref_counts[block] += 1

    def release(self, block: int) -> None:
        """Drop a reference. Without references, a cached block stays findable until evicted."""
        assert self.ref_counts[block] > 0, f"Block {block} was released twice."
        self.ref_counts[block] -= 1
        if self.ref_counts[block]:
            return
        self.num_free_blocks += 1
        if block not in self._hash_by_block:
            self._empty.append(block)
        elif not self.pin_counts[block]:
            self._evictable[block] = None

    def pin(self, block: int) -> None:
        """Keep a cached block in preference to those that are not pinned."""
        self.pin_counts[block] += 1
        self._evictable.pop(block, None)

    def unpin(self, block: int) -> None:
        self.pin_counts[block] -= 1
        if not self.pin_counts[block] and not self.ref_counts[block]:
            self._evictable[block] = None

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

    def uncache(self, block: int) -> None:
        """Take a block that is not pinned out of the prefix cache."""
        assert not self.pin_counts[block], f"Block {block} is pinned."
        del self._block_by_hash[self._hash_by_block.pop(block)]
        if not self.ref_counts[block]:
            del self._evictable[block]
            self._empty.append(block)
