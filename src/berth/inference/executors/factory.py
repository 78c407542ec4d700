"""Creates executors. Each is imported only when chosen, as PyTorch and the kernels are optional."""

from berth.inference.config import EngineConfig
from berth.inference.executor_interface import Embedder, Executor


def load_executor(config: EngineConfig) -> Executor:
    """Load a model that generates tokens: a language model or a speech model."""
    if config.executor == "torch":
        from berth.inference.executors.torch.executor import TorchExecutor

        return TorchExecutor(config)
    from berth.inference.executors.cpu.executor import CpuExecutor

    return CpuExecutor(config)


def load_embedder(config: EngineConfig) -> Embedder:
    """Load an embedding model."""
    if config.executor == "torch":
        from berth.inference.executors.torch.executor import TorchEmbedder

        return TorchEmbedder(config)
    from berth.inference.executors.cpu.executor import CpuEmbedder

    return CpuEmbedder(config)
