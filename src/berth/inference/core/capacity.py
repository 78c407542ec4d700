"""The sizes of an engine's caches, and the largest request that fits in them alone."""

from collections.abc import Mapping
from dataclasses import dataclass

from berth.inference.executor_interface import KVCacheSpec
from berth.protocol.engine_limits import (
    BLOCK_SIZE,
    CPU_MAX_NUM_BATCHED_TOKENS,
    MAX_NUM_SEQS,
    count_blocks,
    count_window_blocks,
)

_UNLIMITED = 2**31


@dataclass(frozen=True)
class Capacity:
    """What the scheduler has to divide among requests. It never changes, so any thread may use it.

    Attributes:
        num_blocks: The size of the pool for each kind of self-attention layer.
        max_num_seqs: The most sequences that run at once, if the other sizes allow it.
        num_state_slots: It is None for a model without recurrent layers.
    """

    num_blocks: Mapping[KVCacheSpec, int]
    max_num_batched_tokens: int = CPU_MAX_NUM_BATCHED_TOKENS
    max_num_seqs: int = MAX_NUM_SEQS
    num_state_slots: int | None = None
    num_cross_attn_blocks: int = 0

    @property
    def max_running_seqs(self) -> int:
        # Decoding must leave room in a step for a prefill.
        limit = min(self.max_num_seqs, self.max_num_batched_tokens - 1)
        return limit if self.num_state_slots is None else min(limit, self.num_state_slots)

    def find_tightest_pool(self, prompt_len: int, num_seqs: int) -> tuple[KVCacheSpec, int]:
        """Return the pool that limits a request's output most, and the longest output it allows.

        That length is sure to fit even if the sequences share only their prompt. It is 0 if the
        prompt does not fit.
        """
        limits = (
            (spec, self._limit_new_tokens(spec, prompt_len, num_seqs)) for spec in self.num_blocks
        )
        return min(
            limits,
            key=lambda each: (each[1], bool(each[0].sliding_window)),
            default=(KVCacheSpec(), _UNLIMITED),
        )

    def _limit_new_tokens(self, spec: KVCacheSpec, prompt_len: int, num_seqs: int) -> int:
        num_blocks, step = self.num_blocks[spec], self.max_num_batched_tokens
        if window := spec.sliding_window:
            if count_window_blocks(window, _UNLIMITED, step, num_seqs) <= num_blocks:
                return _UNLIMITED
            # If any prompt can pass through the pool, only its last window stays there.
            if count_window_blocks(window, _UNLIMITED, step, 1) <= num_blocks:
                num_kept = count_blocks(window) * BLOCK_SIZE + prompt_len % BLOCK_SIZE
                prompt_len = min(prompt_len, num_kept)
        num_shared = prompt_len // BLOCK_SIZE
        if count_blocks(prompt_len) > num_blocks:
            return 0
        # The last output token is never computed and needs no slot, so there is room for one.
        num_slots = (num_shared + (num_blocks - num_shared) // num_seqs) * BLOCK_SIZE
        return max(num_slots - prompt_len + 1, 1)
