"""An adapter for each engine: what it can run, how it starts, how it is spoken to."""

from berth.config.settings import EngineName
from berth.engines.base.adapter import EngineAdapter, ServedModelConfig
from berth.engines.base.chat_fallback import ModelDialect
from berth.engines.base.translate import RequestTranslator
from berth.engines.builtin.adapter import BuiltinAdapter
from berth.engines.llamacpp.adapter import LlamaCppAdapter
from berth.engines.vllm.adapter import VllmAdapter
from berth.planner.plan import ModelPlan
from berth.protocol.tool_calls.formats import reads_system, reads_tools

_TEMPLATE_FLAGS = ("--chat-template", "--chat-template-file", "--tool-call-parser")
ADAPTERS: dict[EngineName, EngineAdapter] = {
    "builtin": BuiltinAdapter(),
    "vllm": VllmAdapter(),
    "llamacpp": LlamaCppAdapter(),
}


def dialect_for(plan: ModelPlan, served: ServedModelConfig) -> RequestTranslator:
    dialect, template = ADAPTERS[plan.engine].dialect, served.checkpoint.tool_template
    if plan.engine == "builtin":
        return dialect
    has_own = plan.replicas[0].flags.find(*_TEMPLATE_FLAGS)
    return ModelDialect(
        dialect,
        lacks_tools=bool(template) and not reads_tools(template) and not has_own,
        has_system=reads_system(template),
        splits_reasoning=served.splits_reasoning,
    )
