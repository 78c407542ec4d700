"""How each family of models writes a call, and which one a chat template is of."""

import secrets
import string
from dataclasses import dataclass

THINK_START, THINK_END = "<think>", "</think>"
_ID_LETTERS = string.ascii_letters + string.digits
ID_LENGTH = 9  # Mistral's templates refuse any other


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are `opener lead head ARGUMENTS tail (separator head ARGUMENTS tail)* ending`."""

    vllm_parser: str
    opener: str
    head: str  # with NAME for the function's
    tail: str
    separator: str
    lead: str = ""
    ending: str = ""
    may_be_bare: bool = False  # a message that begins with a head needs no opener
    one_in_a_message: bool = False  # its template takes no more

    def head_for(self, name: str) -> str:
        return self.head.replace("NAME", name)


_JSON_HEAD = '{"name": "NAME", "arguments": '
HERMES = ToolCallFormat(
    "hermes", "<tool_call>", f"\n{_JSON_HEAD}", "}\n</tool_call>", "\n<tool_call>"
)
LLAMA = ToolCallFormat(
    "llama3_json",
    "<|python_tag|>",
    '{"name": "NAME", "parameters": ',
    "}",
    "; ",
    may_be_bare=True,
    one_in_a_message=True,
)
MISTRAL = ToolCallFormat("mistral", "[TOOL_CALLS]", _JSON_HEAD, "}", ", ", lead="[", ending="]")
LATER_MISTRAL = ToolCallFormat("mistral", "[TOOL_CALLS]", "NAME[ARGS]", "", "[TOOL_CALLS]")
# Those that are a token each in some vocabulary.
MARKERS = (
    THINK_START,
    THINK_END,
    "</tool_call>",
    "[ARGS]",
    HERMES.opener,
    LLAMA.opener,
    MISTRAL.opener,
)


def detect_format(template: str) -> ToolCallFormat | None:
    """None if the template's calls are of no kind that is known here, or if it has none."""
    if "[TOOL_CALLS]" in template:
        return LATER_MISTRAL if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template and '"arguments"' in template.replace("\\", ""):
        return HERMES
    return LLAMA if "ipython" in template and "tools" in template else None


def reads_tools(template: str) -> bool:
    return "tools" in template and ("tool_call" in template.lower() or "ipython" in template)


def reads_system(template: str) -> bool:
    """Some refuse a system message, and some leave it out."""
    return "system" in template and "System role not supported" not in template


def new_call_id() -> str:
    return "".join(secrets.choice(_ID_LETTERS) for _ in range(ID_LENGTH))
