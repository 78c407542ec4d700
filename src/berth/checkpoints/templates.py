"""The source text of a checkpoint's chat templates."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from berth.utils.files import is_present, read_json, read_text

TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
# A multimodal checkpoint may keep its template only with its processor, in one of the last two.
_JSON_FILES = (TOKENIZER_CONFIG_FILE, "chat_template.json", "processor_config.json")
FILES = (*_JSON_FILES, CHAT_TEMPLATE_FILE, TOOL_TEMPLATE_FILE)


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
    """Read the templates as transformers does: .jinja files override those in JSON files."""
    if is_present(folder / CHAT_TEMPLATE_FILE):
        source_file = CHAT_TEMPLATE_FILE
        templates = {"default": read_text(folder / CHAT_TEMPLATE_FILE)}
    else:
        found = ((file, named) for file in _JSON_FILES if (named := _read_named(folder / file)))
        source_file, templates = next(found, (TOKENIZER_CONFIG_FILE, {}))
    if is_present(folder / TOOL_TEMPLATE_FILE):
        templates["tool_use"] = read_text(folder / TOOL_TEMPLATE_FILE)
    return ChatTemplates.from_named(templates, source_file)


def _read_named(path: Path) -> dict[str, str]:
    """Read `chat_template`, which is one template, or a list or an object of named ones."""
    value = read_json(path, optional=True).get("chat_template")
    if isinstance(value, list):
        value = {str(e.get("name")): e.get("template") for e in value if isinstance(e, dict)}
    named = value if isinstance(value, dict) else {"default": value}
    return {name: text for name, text in named.items() if text and isinstance(text, str)}
