"""The registry of tool-call formats. To support another, define it and add it to `FORMATS`."""

from berth.protocol.tool_calls.base import THINK_END, THINK_START, ToolCallFormat
from berth.protocol.tool_calls.json_format import JsonToolCallFormat

HERMES = JsonToolCallFormat(
    name="hermes",
    template_markers=("<tool_call>", '"arguments"'),
    special_tokens=("<tool_call>", "</tool_call>"),
    start_marker="<tool_call>",
    call_prefix='\n{"name": "NAME", "arguments": ',
    call_suffix="}\n</tool_call>",
    separator="\n<tool_call>",
)
LLAMA3_JSON = JsonToolCallFormat(
    name="llama3_json",
    template_markers=("ipython", "tools"),
    special_tokens=("<|python_tag|>",),
    allows_bare_calls=True,
    one_call_per_message=True,
    start_marker="<|python_tag|>",
    call_prefix='{"name": "NAME", "parameters": ',
    call_suffix="}",
    separator="; ",
)
MISTRAL_JSON = JsonToolCallFormat(
    name="mistral",
    template_markers=("[TOOL_CALLS]",),
    special_tokens=("[TOOL_CALLS]",),
    requires_short_ids=True,
    start_marker="[TOOL_CALLS]",
    list_start="[",
    call_prefix='{"name": "NAME", "arguments": ',
    call_suffix="}",
    separator=", ",
    list_end="]",
)
MISTRAL_ARGS = JsonToolCallFormat(
    name="mistral",
    template_markers=("[TOOL_CALLS]", "[ARGS]"),
    special_tokens=("[TOOL_CALLS]", "[ARGS]"),
    requires_short_ids=True,
    start_marker="[TOOL_CALLS]",
    call_prefix="NAME[ARGS]",
    separator="[TOOL_CALLS]",
)

# The first format that matches a template wins, so the more specific ones come first.
FORMATS: tuple[ToolCallFormat, ...] = (MISTRAL_ARGS, MISTRAL_JSON, HERMES, LLAMA3_JSON)
# The format that a model is asked to use when its template has none.
FALLBACK_FORMAT = HERMES
# Tokens that the parsers must see, even where a tokenizer would skip them as special.
SPECIAL_TOKENS = sorted({THINK_START, THINK_END}.union(*(f.special_tokens for f in FORMATS)))


def detect_format(template: str) -> ToolCallFormat | None:
    """Return the format of a chat template's tool calls, if it is a known one."""
    source = template.replace("\\", "")  # templates escape quotes inside Jinja strings
    return next((f for f in FORMATS if all(text in source for text in f.template_markers)), None)
