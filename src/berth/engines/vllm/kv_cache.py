"""vLLM's paged cache, for the layers of one rank.

Layers of one kind form groups of equal size, padded if need be. A block belongs to one group and
holds a page for each of its layers. All pages have one size in bytes.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from berth.checkpoints.shape import LayerShape
from berth.utils.units import ceil_div, round_up

_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class CacheSettings:
    tensor: int
    cache_bytes: float  # for each value
    dtype_bytes: int
    in_flight_tokens: int  # that a window keeps beyond its length
    hybrid: bool  # False where every layer keeps every token


@dataclass(frozen=True)
class Paging:
    block_bytes: int
    block_tokens: int
    groups: tuple[tuple[int, int | None, int], ...]  # how many, their window, tokens in a page
    states: int  # groups that take one block for each sequence
    in_flight_tokens: int

    @property
    def group_count(self) -> int:
        return self.states + sum(count for count, _, _ in self.groups)

    def context_blocks(self, context: int) -> int:
        blocks = self.states
        for count, window, page_tokens in self.groups:
            if window is None:
                blocks += count * ceil_div(context, page_tokens)
            else:  # one more, as a window need not start where a page does
                kept = min(window - 1 + self.in_flight_tokens, context)
                blocks += count * (ceil_div(kept, page_tokens) + 1)
        return max(1, blocks)

    def needed_bytes(self, context: int, contexts: int) -> int:
        return (contexts * self.context_blocks(context) + 1) * self.block_bytes  # block 0 is null


def paging(layers: Sequence[LayerShape], settings: CacheSettings) -> Paging:
    kinds: Counter[tuple[int | None, int]] = Counter()  # (window, bytes for a token) -> layers
    states = state_bytes = 0
    for layer in layers:
        if (attention := layer.attention) and attention.kv_heads:
            heads = max(1, attention.kv_heads // settings.tensor)
            size = int(heads * (attention.key_size + attention.value_size) * settings.cache_bytes)
            slides = settings.hybrid and not attention.chunked
            kinds[attention.window if slides else None, max(1, size)] += 1
        elif state := layer.recurrence:
            states += 1
            size = state.state_values * (4 if state.float32_state else settings.dtype_bytes)
            size += state.conv_values * settings.dtype_bytes
            state_bytes = max(state_bytes, size // settings.tensor)

    widest_bytes = max((size for _, size in kinds), default=1)
    block_tokens = round_up(max(1, ceil_div(state_bytes, widest_bytes)), _BLOCK_TOKENS)
    page_bytes = block_tokens * widest_bytes
    counts = [count for count in (*kinds.values(), states) if count] or [1]
    group_size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    groups = tuple(
        (ceil_div(count, group_size), window, page_bytes // size)
        for (window, size), count in kinds.items()
    )
    state_groups = ceil_div(states, group_size)
    return Paging(
        group_size * page_bytes, block_tokens, groups, state_groups, settings.in_flight_tokens
    )
