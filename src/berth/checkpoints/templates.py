"""The text of a checkpoint's chat templates."""

from dataclasses import dataclass
from pathlib import Path

from berth.utils.files import is_present, read_json, read_text

TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TEMPLATE_FILES = (TOKENIZER_CONFIG_FILE, CHAT_TEMPLATE_FILE, TOOL_TEMPLATE_FILE)


@dataclass(frozen=True)
class ChatTemplates:
    """Each is empty if there is none."""

    default: str
    tool_use: str
    source_file: str


def read_templates(folder: Path) -> ChatTemplates:
    given = read_json(folder / TOKENIZER_CONFIG_FILE, optional=True).get("chat_template")
    listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
    named = {
        str(entry.get("name")): entry["template"]
        for entry in listed
        if isinstance(entry, dict) and isinstance(entry.get("template"), str)
    }
    file = TOKENIZER_CONFIG_FILE
    if is_present(folder / CHAT_TEMPLATE_FILE):
        named, file = {"default": read_text(folder / CHAT_TEMPLATE_FILE)}, CHAT_TEMPLATE_FILE
    if is_present(folder / TOOL_TEMPLATE_FILE):
        named["tool_use"] = read_text(folder / TOOL_TEMPLATE_FILE)
    usual = named.get("default", "")
    return ChatTemplates(usual, named.get("tool_use", usual), file)
