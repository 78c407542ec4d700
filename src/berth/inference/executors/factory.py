"""Creates executors. Each is imported only when chosen, as PyTorch and the kernels are optional."""

from berth.checkpoints.checkpoint import Checkpoint
from berth.inference.executor_interface import Embedder, ModelRunner
from berth.inference.executors.config import ExecutorConfig


def load_model_runner(checkpoint: Checkpoint, config: ExecutorConfig) -> ModelRunner:
    """Load a model that generates tokens: a language model or a speech model."""
    if config.executor == "torch":
        from berth.inference.executors.torch.executor import TorchExecutor

        return TorchExecutor(checkpoint, config)
    from berth.inference.executors.cpu.executor import CpuExecutor

    return CpuExecutor(checkpoint, config)


def load_embedder(checkpoint: Checkpoint, config: ExecutorConfig) -> Embedder:
    """Load an embedding model."""
    if config.executor == "torch":
        from berth.inference.executors.torch.executor import TorchEmbedder

        return TorchEmbedder(checkpoint, config)
    from berth.inference.executors.cpu.executor import CpuEmbedder

    return CpuEmbedder(checkpoint, config)
