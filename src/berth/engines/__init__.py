"""An adapter for each engine: what it can run, how it starts, how it is spoken to."""

from berth.api.calls.formats import reads_system, reads_tools
from berth.engines.adapter import EngineAdapter, Served
from berth.engines.builtin import BuiltinAdapter
from berth.engines.dialects.dialect import Dialect
from berth.engines.dialects.per_model import ModelDialect
from berth.engines.llamacpp import LlamaAdapter
from berth.engines.vllm import VllmAdapter
from berth.planner.plan import ModelPlan
from berth.settings.runtime import Engine

_TEMPLATE_FLAGS = ("--chat-template", "--chat-template-file", "--tool-call-parser")
ADAPTERS: dict[Engine, EngineAdapter] = {
    "builtin": BuiltinAdapter(),
    "vllm": VllmAdapter(),
    "llamacpp": LlamaAdapter(),
}


def dialect_for(plan: ModelPlan, served: Served) -> Dialect:
    dialect, template = ADAPTERS[plan.engine].dialect, served.source.tool_template
    if plan.engine == "builtin":
        return dialect
    has_own = plan.replicas[0].flags.find(*_TEMPLATE_FLAGS)
    return ModelDialect(
        dialect,
        lacks_tools=bool(template) and not reads_tools(template) and not has_own,
        has_system=reads_system(template),
        splits_reasoning=served.splits_reasoning,
    )
