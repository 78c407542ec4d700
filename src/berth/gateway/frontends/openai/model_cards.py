"""The entries of `/v1/models`, which clients of several servers read."""

import time

from berth.controller.manager import ManagedModel
from berth.errors import InputError
from berth.utils.validation import Json

_START_TIME = int(time.time())  # reported as each model's creation time
_START_DATE = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_START_TIME))
_TASK_LABELS = {"text": "chat", "speech": "transcription", "embedding": "embeddings"}


def build_model_card(model: ManagedModel | None, name: str) -> Json:
    """Describe a model under one of its names, with the fields of each server's clients.

    `model` is None for a stored model that is still being planned.
    """
    context = model.plan.context if model else None
    return {
        **{"id": name, "object": "model", "created": _START_TIME, "owned_by": "berth"},
        **{"max_model_len": context, "context_length": context},
        "downloaded": not model or _is_downloaded(model),
        "labels": _list_labels(model) if model else [],
        "recipe": model.plan.engine if model else None,
        # Anthropic's clients call the same route.
        **{"type": "model", "display_name": name, "created_at": _START_DATE, "lifecycle": "active"},
        **{"max_input_tokens": context, "max_tokens": context},
    }


def _is_downloaded(model: ManagedModel) -> bool:
    """Only a hub model that loads on demand is offered before its weights have been fetched."""
    if not model.load_on_demand:
        return True
    remote = [each for each in model.config.checkpoint.with_draft if each.is_remote]
    try:
        return all(path.exists() for each in remote for path in each.weight_files())
    except InputError:
        return False


def _list_labels(model: ManagedModel) -> list[str]:
    """Return Lemonade's labels: the model's task, and then what else it can do."""
    template = model.translator.template if model.task == "text" else None
    abilities = {
        "reasoning": template and template.supports_thinking,
        "tool-calling": template and template.supports_tools,
        "vision": model.config.checkpoint.projector,
    }
    return [_TASK_LABELS[model.task], *(label for label, has in abilities.items() if has)]
