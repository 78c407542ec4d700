"""One list of tokens, and what it holds in each cache."""

import hashlib
from array import array
from dataclasses import dataclass, field

from berth.inference.core.resume_plan import ResumePlan
from berth.inference.executor_interface import NO_STATE, KVCacheSpec
from berth.protocol.engine_limits import BLOCK_SIZE


@dataclass(eq=False, slots=True)
class Sequence:
    """Each beam or sample of a request is a sequence.

    Attributes:
        cache_salt: It seeds the block hashes, so that equal tokens with different salts never
            match. None keeps the sequence out of the prefix cache.
        block_tables: Its block table in the pool of each kind of attention layer.
        resume_plan: Where it leaves resume points. A fork leaves none.
        num_computed: `token_ids[:num_computed]` are in the cache. Between steps, each block table
            covers exactly those tokens, and `state_slot` holds the recurrent state after them.
        block_hashes: The hashes of the leading full blocks, computed on demand.
        pending_states: The position and slot of each state that the current step writes, in order.
    """

    token_ids: list[int]
    cache_salt: bytes | None
    block_tables: dict[KVCacheSpec, list[int]]
    resume_plan: ResumePlan | None = None
    num_computed: int = 0
    block_hashes: list[bytes] = field(default_factory=list)
    state_slot: int = NO_STATE
    pending_states: tuple[tuple[int, int], ...] = ()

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

    def hash_prefix(self, position: int) -> bytes:
        """Return the hash of the tokens before `position`, which is the end of a block."""
        return self.hash_block(position // BLOCK_SIZE - 1)


Chunk = tuple[Sequence, int]  # A sequence, and how many of its tokens one step computes.
