"""The built-in engine's fixed sizes, which the engine and its memory estimator must agree on.

They are in this package because `engines/` may not import `inference/`.
"""

BLOCK_SIZE = 16  # Tokens in one KV cache block. The C kernels are compiled for this size.
MAX_NUM_SEQS = 192  # Sequences in one step of a generative model. Each beam is a sequence.
MAX_EMBEDDING_SEQS = 64  # Texts in one step of an embedding model.

# Tokens in one step: enough to amortize reading the weights, and few enough that a prefill chunk
# delays running requests only briefly.
CPU_MAX_NUM_BATCHED_TOKENS = 256
GPU_MAX_NUM_BATCHED_TOKENS = 2048

MIN_WINDOW_POOL_TOKENS = 4096  # A sliding window's pool has room for this, if the KV cache has.
# Slots for a hybrid model's recurrent states. Each running sequence takes one, and the rest hold
# saved states for the prefix cache. With fewer than this, a conversation's states are not kept.
MIN_NUM_STATE_SLOTS = 4


def count_blocks(num_tokens: int) -> int:
    """Return the number of KV cache blocks that hold `num_tokens` tokens."""
    return -(-num_tokens // BLOCK_SIZE)


def count_window_blocks(window: int) -> int:
    """Return the most blocks that one token attends to in a layer with this sliding window."""
    return count_blocks(window - 1) + 1


def count_pool_blocks(sliding_window: int | None, kv_cache_tokens: int, max_model_len: int) -> int:
    """Return the size of the block pool for the attention layers with this sliding window.

    A full-attention pool holds `kv_cache_tokens`. A sliding window's pool starts with what one
    sequence of `max_model_len` needs, which is little. Any further capacity is for other sequences,
    of which the short ones need as much here as in a full pool, so this pool gets half of it.
    """
    num_blocks = count_blocks(kv_cache_tokens)
    if sliding_window is None:
        return num_blocks
    window_blocks = count_window_blocks(sliding_window)
    base = max(count_blocks(MIN_WINDOW_POOL_TOKENS), 3 * window_blocks)
    further = max(0, num_blocks - count_blocks(max_model_len)) // 2
    return min(num_blocks, base + min(further, MAX_NUM_SEQS * window_blocks))
