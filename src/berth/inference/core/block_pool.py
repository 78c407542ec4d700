"""A pool of reference-counted blocks that remembers what full blocks hold."""

from collections import OrderedDict


class BlockPool:
    """A block is held (it has references), idle (none, but still findable by key), or free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._references = [0] * size
        # A stack, so that memory already touched is used again before fresh memory.
        self._free = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def references(self, block: int) -> int:
        return self._references[block]

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._references[block] = 1
        return block

    def retain(self, block: int) -> None:
        if not self._references[block]:
            del self._idle[block]
        self._references[block] += 1

    def release(self, block: int) -> None:
        assert self._references[block] > 0, f"block {block} released twice"
        self._references[block] -= 1
        if self._references[block]:
            return
        if block in self._key_of:
            self._idle[block] = None
        else:
            self._free.append(block)

    def publish(self, block: int, key: bytes) -> int:
        """Makes a full block findable. Returns the block that the caller now holds: an earlier one
        with the same content takes its place, so each key has one block."""
        existing = self._block_of.setdefault(key, block)
        if existing == block:
            self._key_of[block] = key
        else:
            self.retain(existing)
            self.release(block)
        return existing
