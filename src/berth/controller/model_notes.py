"""What a plan says about a model's chat abilities and its own code, on the chosen engine."""

from berth.engines.base import ServedModelConfig
from berth.engines.base.templates import TEMPLATE_FLAGS
from berth.engines.registry import ADAPTERS
from berth.planner.plan import UNKNOWN_FORMAT, ChatAbilities, Message, ModelPlan


def describe_chat(served: ServedModelConfig, plan: ModelPlan) -> ChatAbilities | None:
    """Returns None for a model that cannot chat."""
    checkpoint, template, replica = served.checkpoint, served.template, plan.replicas[0]
    has_template = checkpoint.chat_templates.tool_use or replica.flags.find(*TEMPLATE_FLAGS)
    if checkpoint.shape.task != "text" or not has_template:
        return None
    images = ADAPTERS[plan.engine].takes_images(checkpoint, replica)
    if not template:
        return ChatAbilities(UNKNOWN_FORMAT, UNKNOWN_FORMAT, False, images, False)
    tool_format = UNKNOWN_FORMAT if template.supports_tools else None
    reasoning_format = UNKNOWN_FORMAT if template.supports_thinking else None
    return ChatAbilities(
        template.tool_call_format.name if template.tool_call_format else tool_format,
        template.reasoning_format.name if template.reasoning_format else reasoning_format,
        template.opens_reasoning,
        images,
        template.renders_images,
    )


def explain_remote_code(
    served: ServedModelConfig, plan: ModelPlan
) -> tuple[list[Message], list[Message]]:
    """Returns the reasons and warnings about a checkpoint's code that the engine may not run."""
    code, flag = served.checkpoint.remote_code, ADAPTERS[plan.engine].remote_code_flag
    if not code or not flag or plan.replicas[0].flags.find(flag):
        return [], []
    has_code = f"has Python code of its own (auto_map in {code.source_file})"
    if not code.is_needed:
        text = f"The model {has_code}, but a recent {plan.engine_title} loads it without {flag}."
        return [Message("unused_remote_code", text)], []
    text = (
        f"Model {plan.name!r} {has_code}, which {plan.engine_title} needs to load it. Berth never "
        f"allows that by itself. If you trust the code, add --engine-args={flag}, or put {flag} "
        "among the --engine-args that you already give."
    )
    return [], [Message("needs_remote_code", text)]
