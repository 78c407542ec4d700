"""The interface between the cache manager and each kind of cache."""

from abc import ABC, abstractmethod

from berth.inference.core.block_pool import BlockPool
from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.core.sequence import Sequence
from berth.inference.executor_interface import ForwardBatch
from berth.protocol.engine_limits import BLOCK_SIZE


class Cache(ABC):
    """What one kind of layer keeps between steps, in a pool of its own size."""

    def __init__(self, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks)

    @abstractmethod
    def count_reserved_blocks(self, request: SchedulerRequest) -> int:
        """Count the blocks to set aside for a request when deciding whether to admit another."""

    @property
    def num_reservable_blocks(self) -> int:
        return self.pool.num_free_blocks

    @abstractmethod
    def allocate(self, scheduled: ScheduledRequest, batch: ForwardBatch) -> None:
        """Take the blocks for a request's part of a step, and describe them in the batch.

        The request's tokens have not been added to the batch yet.
        """


class SequenceCache(Cache):
    """A cache whose contents depend on a sequence's tokens, so that they can be shared.

    Its methods leave `Sequence.num_computed` for the cache manager to update.
    """

    @abstractmethod
    def find_first_block(self, position: int) -> int:
        """Return the index of the first block that is needed to resume at `position`.

        Every block from there up to the position is needed, each under the hash of its prefix.
        """

    @abstractmethod
    def load(self, sequence: Sequence, position: int) -> None:
        """Replace what a sequence holds with what the prefix cache has for `position`."""

    @abstractmethod
    def share(self, sequence: Sequence, source: Sequence) -> None:
        """Replace what a sequence holds with references to what `source` holds."""

    @abstractmethod
    def commit(self, sequence: Sequence, num_computed: int) -> None:
        """Keep what a step wrote for the tokens before `num_computed`, and roll back the rest."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None:
        """Release all that a sequence holds, including what an unfinished step has taken."""

    def find_cached_blocks(self, sequence: Sequence, position: int) -> list[int] | None:
        """Return the blocks that are needed to resume at `position`, if they are all cached."""
        blocks = []
        for index in range(self.find_first_block(position), position // BLOCK_SIZE):
            if (block := self.pool.get_cached_block(sequence.hash_block(index))) is None:
                return None
            blocks.append(block)
        return blocks
