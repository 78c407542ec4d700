"""The layout of vLLM's paged KV cache on one rank.

vLLM sorts the layers by kind into KV cache groups of equal size, padded if necessary. A block
belongs to one group, and holds one page for each of its layers. All pages have the same size in
bytes, so a layer with smaller keys and values fits more tokens in a page.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from berth.checkpoints.shape import LayerShape
from berth.utils.units import ceil_div, round_up

_BLOCK_SIZE = 16  # vLLM's default, in tokens.


@dataclass(frozen=True)
class KVCacheConfig:
    """The settings that decide the layout."""

    tp_size: int
    kv_dtype_bytes: int
    dtype_bytes: int
    in_flight_tokens: int  # Scheduled tokens, which a sliding window keeps beyond its length.
    is_hybrid: bool  # If False, sliding-window layers keep every token too.


class KVCacheLayout:
    """The KV cache of one rank's layers, laid out as vLLM's hybrid KV cache manager does.

    Attributes:
        block_size: The number of tokens in a page of the widest layer.
        block_bytes: The size of a block, which has a page for each layer of a group.
        num_groups: The number of KV cache groups, of all kinds.
        num_state_groups: The groups of recurrent layers, which take one block for each sequence.
    """

    def __init__(self, layers: Sequence[LayerShape], config: KVCacheConfig) -> None:
        layer_counts: Counter[tuple[int | None, int]] = Counter()  # By window and bytes per token.
        num_recurrent_layers = state_bytes = 0
        for layer in layers:
            if (attention := layer.attention) and attention.kv_heads:
                num_heads = max(1, attention.kv_heads // config.tp_size)
                token_values = num_heads * (attention.key_size + attention.value_size)
                window = attention.window if config.is_hybrid and not attention.chunked else None
                layer_counts[window, max(1, token_values * config.kv_dtype_bytes)] += 1
            elif state := layer.recurrence:
                num_recurrent_layers += 1
                size_bytes = state.state_values * (4 if state.float32_state else config.dtype_bytes)
                size_bytes += state.conv_values * config.dtype_bytes
                state_bytes = max(state_bytes, size_bytes // config.tp_size)

        # A page must hold a whole recurrent state, so vLLM raises the block size until it does.
        max_token_bytes = max((token_bytes for _, token_bytes in layer_counts), default=1)
        self.block_size = round_up(max(1, ceil_div(state_bytes, max_token_bytes)), _BLOCK_SIZE)
        page_bytes = self.block_size * max_token_bytes
        counts = [count for count in (*layer_counts.values(), num_recurrent_layers) if count] or [1]
        group_size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        self.block_bytes = group_size * page_bytes
        # For each kind of attention layer: the number of groups, the window, and a page's tokens.
        self._attention_groups = [
            (ceil_div(count, group_size), window, page_bytes // token_bytes)
            for (window, token_bytes), count in layer_counts.items()
        ]
        self.num_state_groups = ceil_div(num_recurrent_layers, group_size)
        self.num_groups = self.num_state_groups + sum(n for n, _, _ in self._attention_groups)
        self._in_flight_tokens = config.in_flight_tokens

    def blocks_per_sequence(self, context: int) -> int:
        num_blocks = self.num_state_groups
        for count, window, page_tokens in self._attention_groups:
            if window is None:
                num_blocks += count * ceil_div(context, page_tokens)
            else:  # A window takes one page more, since it need not start at a page boundary.
                window_tokens = min(window - 1 + self._in_flight_tokens, context)
                num_blocks += count * (ceil_div(window_tokens, page_tokens) + 1)
        return max(1, num_blocks)

    def required_bytes(self, context: int, num_seqs: int) -> int:
        """Return the size of a cache for these sequences, with vLLM's reserved null block."""
        return (num_seqs * self.blocks_per_sequence(context) + 1) * self.block_bytes
