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

# The saved recurrent states that one agent needs: at its system prompt, at the last user message,
# and at the ends of the last prompt and the last answer.
NUM_SAVED_STATES_PER_CONVERSATION = 4

# A draft model reads only the end of a long sequence, and follows few sequences, because a large
# batch has no spare compute for drafts. Each has a state for its verified tokens and its draft.
DRAFT_MAX_MODEL_LEN = 2048
DRAFT_KV_TOKENS = 4096
DRAFT_MAX_NUM_SEQS = 8
DRAFT_STATE_SLOTS = 2 * DRAFT_MAX_NUM_SEQS


def count_blocks(num_tokens: int) -> int:
    """Return the number of KV cache blocks that hold `num_tokens` tokens."""
    return -(-num_tokens // BLOCK_SIZE)


def count_window_blocks(
    window: int, max_model_len: int, max_num_batched_tokens: int, num_seqs: int
) -> int:
    """Return the most blocks that unrelated sequences hold at once in a sliding window's pool.

    Neither a window nor a step's new tokens need start at a block's start, so each may take one
    block more.
    """
    num_blocks = num_seqs * (count_blocks(window) + 2) + count_blocks(max_num_batched_tokens)
    return min(num_blocks, num_seqs * count_blocks(max_model_len))


def count_state_slots(num_seqs: int) -> int:
    """Return the slots for the recurrent states of running sequences, and one for draft tokens."""
    return num_seqs + 1


def choose_kv_precision(precision: str, requested: str | None) -> str:
    """Return the type of the KV cache on the CPU kernels, for weights of the type `precision`."""
    return requested or ("float32" if precision == "float32" else "float16")


def count_cached_head_bytes(width: int, kv_precision: str, *, is_latent: bool = False) -> int:
    """Return what one head of one token's key, value or latent takes in the KV cache."""
    if kv_precision == "int8":  # A head has one float32 scale, and a latent one for each 64 values.
        return width + 4 * (-(-width // 64) if is_latent else 1)
    return width * (4 if kv_precision == "float32" else 2)
