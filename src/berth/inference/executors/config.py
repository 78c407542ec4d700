"""The settings that an executor is created with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExecutorConfig:
    """Where and in what precision a model runs, and the sizes that its buffers are made for."""

    executor: str  # "cpu" for the C kernels, or "torch"
    device: str  # as PyTorch names it
    precision: str
    threads: int
    max_model_len: int
    max_num_batched_tokens: int
    num_blocks: int = 0  # in each pool of the KV cache
    max_encoder_outputs: int = 0  # that the cross-attention cache holds at once
