"""The source text of a checkpoint's chat templates."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from berth.utils.files import is_present, read_json, read_text

TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
FILES = (TOKENIZER_CONFIG_FILE, CHAT_TEMPLATE_FILE, TOOL_TEMPLATE_FILE)


@dataclass(frozen=True)
class ChatTemplates:
    """A model's Jinja chat templates. Each is empty if the model has none.

    Attributes:
        default: The template for a request without tools.
        tool_use: The template for a request with tools, which for most models is `default`.
        source_file: The name of the file that holds `default`, for messages.
    """

    default: str = ""
    tool_use: str = ""
    source_file: str = ""

    @classmethod
    def from_named(cls, templates: Mapping[str, str], source_file: str) -> Self:
        """Pick the two templates from those that a checkpoint lists by name."""
        default = templates.get("default", "")
        return cls(default, templates.get("tool_use", default), source_file)


def read_templates(folder: Path) -> ChatTemplates:
    """Read the templates as transformers does: .jinja files override tokenizer_config.json."""
    value = read_json(folder / TOKENIZER_CONFIG_FILE, optional=True).get("chat_template")
    entries = value if isinstance(value, list) else [{"name": "default", "template": value}]
    templates = {
        str(entry.get("name")): entry["template"]
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("template"), str)
    }
    source_file = TOKENIZER_CONFIG_FILE
    if is_present(folder / CHAT_TEMPLATE_FILE):
        source_file = CHAT_TEMPLATE_FILE
        templates = {"default": read_text(folder / CHAT_TEMPLATE_FILE)}
    if is_present(folder / TOOL_TEMPLATE_FILE):
        templates["tool_use"] = read_text(folder / TOOL_TEMPLATE_FILE)
    return ChatTemplates.from_named(templates, source_file)
