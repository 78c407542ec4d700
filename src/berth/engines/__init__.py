"""An adapter for each engine: what it can run, how it starts, how it is spoken to."""

from berth.engines.adapter import EngineAdapter
from berth.engines.builtin import BuiltinAdapter
from berth.engines.llamacpp import LlamaAdapter
from berth.engines.vllm import VllmAdapter
from berth.settings.runtime import Engine

ADAPTERS: dict[Engine, EngineAdapter] = {
    "builtin": BuiltinAdapter(),
    "vllm": VllmAdapter(),
    "llamacpp": LlamaAdapter(),
}
