"""The settings that an engine is built from."""

from dataclasses import dataclass
from typing import Literal

from berth.checkpoints.checkpoint import Checkpoint
from berth.inference.executor_interface import KVCacheSpec
from berth.protocol import engine_limits

# Prompt tokens that one step scores, each of which takes a row of logits. The memory estimate
# allows PyTorch 12 copies of a row for each of MAX_NUM_SEQS sequences, and scoring needs far fewer.
CPU_MAX_NUM_SCORED_TOKENS = 64
GPU_MAX_NUM_SCORED_TOKENS = 4 * engine_limits.MAX_NUM_SEQS


@dataclass(frozen=True)
class EngineConfig:
    """One engine's model, device and sizes. The planner normally chooses the sizes.

    Attributes:
        max_model_len: The most tokens in one sequence, prompt and output together.
        kv_cache_tokens: The capacity of the KV cache. An embedding model has no cache, and takes
            this as the most tokens in one batch.
        kv_precision: The type of the CPU kernels' KV cache, if not the default for `precision`.
        executor: "cpu" for Berth's C kernels, or "torch" for PyTorch.
        device: The device's type in PyTorch, such as "cuda".
        max_encoder_outputs: How many audio windows a speech model decodes at once.
        split_reasoning: Whether a chat response separates reasoning from content.
        speculation: Whether to use speculative decoding, where the executor allows it.
        draft: The draft model for speculative decoding, whose weights are `draft_precision`.
        draft_head: Whether speculation also uses the checkpoint's multi-token prediction head.
        num_state_slots: How many recurrent states a hybrid model keeps, in use or saved.
        window_cache_tokens: The capacity of each sliding window's pool, if not `kv_cache_tokens`.
        max_num_seqs: The most sequences that run at once. State slots beyond these always remain
            for saved states.
    """

    checkpoint: Checkpoint
    precision: str
    max_model_len: int
    kv_cache_tokens: int
    threads: int
    executor: Literal["cpu", "torch"] = "cpu"
    device: str = "cpu"
    max_encoder_outputs: int = 0
    split_reasoning: bool = False
    speculation: bool = True
    num_state_slots: int = 32
    window_cache_tokens: int | None = None
    kv_precision: str | None = None
    max_num_seqs: int = engine_limits.MAX_NUM_SEQS
    draft: Checkpoint | None = None
    draft_precision: str = "int8"
    draft_head: bool = False

    def make_draft_config(self) -> "EngineConfig":
        """Return the settings of the draft model's executor."""
        assert self.draft
        return EngineConfig(
            self.draft,
            self.draft_precision,
            min(self.draft.shape.context, engine_limits.DRAFT_MAX_MODEL_LEN),
            engine_limits.DRAFT_KV_TOKENS,
            self.threads,
            kv_precision="float16",
            num_state_slots=engine_limits.DRAFT_STATE_SLOTS,
        )

    @property
    def num_blocks(self) -> int:
        return engine_limits.count_blocks(self.kv_cache_tokens)

    def count_pool_blocks(self, spec: KVCacheSpec) -> int:
        """Return the size of the block pool for one kind of attention layer."""
        if spec.sliding_window and self.window_cache_tokens:
            return engine_limits.count_blocks(self.window_cache_tokens)
        return self.num_blocks

    @property
    def max_num_batched_tokens(self) -> int:
        if self.checkpoint.shape.task == "embedding":
            return self.kv_cache_tokens
        if self.device == "cpu":
            return engine_limits.CPU_MAX_NUM_BATCHED_TOKENS
        return engine_limits.GPU_MAX_NUM_BATCHED_TOKENS

    @property
    def max_num_scored_tokens(self) -> int:
        return CPU_MAX_NUM_SCORED_TOKENS if self.device == "cpu" else GPU_MAX_NUM_SCORED_TOKENS
