"""A memory model for each engine."""

from berth.config.settings import EngineName
from berth.engines.base.memory import MemoryEstimator
from berth.engines.builtin.memory import BuiltinMemoryEstimator
from berth.engines.llamacpp.memory import LlamaCppMemoryEstimator
from berth.engines.vllm.memory import VllmMemoryEstimator

SIZERS: dict[EngineName, type[MemoryEstimator]] = {
    "builtin": BuiltinMemoryEstimator,
    "vllm": VllmMemoryEstimator,
    "llamacpp": LlamaCppMemoryEstimator,
}
