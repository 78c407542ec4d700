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


def count_blocks(num_tokens: int) -> int:
    """Return the number of KV cache blocks that hold `num_tokens` tokens."""
    return -(-num_tokens // BLOCK_SIZE)
