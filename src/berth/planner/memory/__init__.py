"""A memory model for each engine."""

from berth.planner.memory.builtin import BuiltinSizer
from berth.planner.memory.llamacpp import LlamaSizer
from berth.planner.memory.sizer import Sizer
from berth.planner.memory.vllm import VllmSizer
from berth.settings.runtime import Engine

SIZERS: dict[Engine, type[Sizer]] = {
    "builtin": BuiltinSizer,
    "vllm": VllmSizer,
    "llamacpp": LlamaSizer,
}
